"""Draws docs/pipeline.svg: a split Qwen2's step on the timeline, with and without a pipeline."""

import json
import math
import tempfile
from pathlib import Path

import torch
from families.pipeline import SETUPS, split_qwen
from matplotlib import pyplot

import pydevsync
from pydevsync.testing import enable_virtual_devices, timeline

PICTURE = Path(__file__).parent.parent / "docs" / "pipeline.svg"
Bars = dict[int, list[tuple[float, float]]]


def one_step(model: torch.nn.Module, ids: torch.Tensor) -> tuple[Bars, float]:
    """Return each device's busy times, as starts and lengths, and the busy devices on average."""
    model(ids, labels=ids).loss.backward()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace.json"
        with timeline(peer_bandwidth=math.inf, host_bandwidth=math.inf, trace=trace) as line:
            model(ids, labels=ids).loss.backward()
        events = json.loads(trace.read_text())["traceEvents"]
    products = [event for event in events if event["name"] == "product"]
    bars: Bars = {}
    for event in sorted(products, key=lambda event: (event["pid"], event["ts"])):
        row = bars.setdefault(event["pid"], [])
        start, length = event["ts"], event["dur"]
        if row and math.isclose(sum(row[-1]), start):
            start, earlier = row.pop()
            length += earlier
        row.append((start, length))
    return bars, line.overlap


def main() -> None:
    devices = enable_virtual_devices(4)
    model = split_qwen(SETUPS["4 devices"], width=64)
    ids = torch.randint(64, (16, 32)).to(devices[0])
    steps = {"The device map as it is": one_step(model, ids)}
    pydevsync.enable_pipeline(model, micro_batches=8)
    steps["With enable_pipeline, in 8 micro-batches"] = one_step(model, ids)

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pipeline"})
    figure, panels = pyplot.subplots(2, figsize=(8, 3.4), sharex=True, layout="constrained")
    for panel, (title, (bars, overlap)) in zip(panels, steps.items(), strict=True):
        for device, row in enumerate(bars.values()):
            panel.broken_barh(row, (device - 0.4, 0.8))
        panel.set_title(f"{title}: {overlap:.1f} of 4 devices busy", loc="left", fontsize=10)
        panel.set_yticks(range(4), [f"device {index}" for index in range(4)])
        panel.set_xticks([])
        panel.invert_yaxis()
    panels[-1].set_xlabel("A simulation of one training step. Only matrix products take time.")
    figure.savefig(PICTURE, metadata={"Date": None})


if __name__ == "__main__":
    main()
