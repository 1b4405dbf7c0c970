"""Draws docs/pipeline.svg: a split Qwen2's step on the timeline, with and without a pipeline."""

import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from families.pipeline import SETUPS, make_split_qwen
from matplotlib import pyplot

import pydevsync
from pydevsync.testing import enable_virtual_devices, timeline

PICTURE = Path(__file__).parent.parent / "docs" / "pipeline.svg"
DEVICES = 4


class Bar(NamedTuple):
    """A stretch of time in which a device is busy."""

    start: float
    length: float


class SimulatedStep(NamedTuple):
    """When each device is busy in one training step, and how many are busy on average."""

    bars_by_device: dict[int, list[Bar]]
    busy_devices: float


def append_bar(bars: list[Bar], bar: Bar) -> None:
    """Add ``bar`` to the list, or lengthen the last one if the two touch."""
    if bars and math.isclose(bars[-1].start + bars[-1].length, bar.start):
        bars[-1] = Bar(bars[-1].start, bars[-1].length + bar.length)
    else:
        bars.append(bar)


def simulate_step(model: torch.nn.Module, ids: torch.Tensor) -> SimulatedStep:
    """Run two steps, and return the second, since the first may do work that is not repeated."""
    model(ids, labels=ids).loss.backward()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf, trace=trace) as simulation:
            model(ids, labels=ids).loss.backward()
        events = json.loads(trace.read_text())["traceEvents"]

    # In the trace, each device is a process.
    products = [event for event in events if event["name"] == "product"]
    bars_by_device: dict[int, list[Bar]] = {}
    for event in sorted(products, key=lambda event: (event["pid"], event["ts"])):
        bars = bars_by_device.setdefault(event["pid"], [])
        append_bar(bars, Bar(start=event["ts"], length=event["dur"]))
    return SimulatedStep(bars_by_device, simulation.overlap)


def draw(steps: dict[str, SimulatedStep]) -> None:
    """Write the picture, with a panel for each step under its title."""
    # With a fixed salt and no date, the same steps give the same file.
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pipeline"})
    figure, panels = pyplot.subplots(2, figsize=(8, 3.4), sharex=True, layout="constrained")
    for panel, (title, step) in zip(panels, steps.items(), strict=True):
        for device, bars in enumerate(step.bars_by_device.values()):
            panel.broken_barh(bars, (device - 0.4, 0.8))
        heading = f"{title}: {step.busy_devices:.1f} of {DEVICES} devices busy"
        panel.set_title(heading, loc="left", fontsize=10)
        panel.set_yticks(range(DEVICES), [f"device {index}" for index in range(DEVICES)])
        panel.set_xticks([])
        panel.invert_yaxis()
    panels[-1].set_xlabel("A simulation of one training step. Only matrix products take time.")
    figure.savefig(PICTURE, metadata={"Date": None})


def main() -> None:
    devices = enable_virtual_devices(DEVICES)
    setup = SETUPS[f"{DEVICES} devices"]
    model = make_split_qwen(setup, width=64)
    ids = torch.randint(setup.vocabulary, (16, 32)).to(devices[0])
    steps = {"The device map as it is": simulate_step(model, ids)}
    pydevsync.enable_pipeline(model, micro_batches=8)
    steps["With enable_pipeline, in 8 micro-batches"] = simulate_step(model, ids)
    draw(steps)


if __name__ == "__main__":
    main()
