"""How busy the collectives keep the links of eight devices, and what a tiny one costs the host.

The spans come from pydevsync.testing.timeline. They bound the overlap, and predict no seconds.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from case import OURS, Case, Config, LazyCase, Work

import pydevsync
from pydevsync._devices import accelerators
from pydevsync.testing import timeline, traffic

LOOP = "a loop of torch's copies"
FIGURE = "times the busiest link's least (timeline)"
Tensors = list[torch.Tensor]


def _cat(pieces: Tensors, device: torch.device) -> torch.Tensor:
    return torch.cat([piece.to(device) for piece in pieces])


def _sum(terms: Tensors, device: torch.device) -> torch.Tensor:
    return functools.reduce(torch.add, (term.to(device) for term in terms))


def _to_each(tensor: torch.Tensor) -> Tensors:
    return [tensor.to(device, copy=True) for device in accelerators()]


def _by_piece(combine: Callable[..., torch.Tensor], inputs: Tensors) -> Tensors:
    columns = zip(*(tensor.chunk(len(inputs)) for tensor in inputs), strict=True)
    return list(map(combine, columns, accelerators()))


def _contenders(name: str, inputs: Tensors) -> dict[str, Work | str]:
    devices = accelerators()
    loops: dict[str, Work] = {
        "all_reduce": lambda: _to_each(_sum(inputs, devices[0])),
        "all_gather": lambda: [_cat(inputs, device) for device in devices],
        "reduce_scatter": lambda: _by_piece(_sum, inputs),
        "all_to_all": lambda: _by_piece(_cat, inputs),
        "broadcast": lambda: _to_each(inputs[0]),
        "reduce": lambda: _sum(inputs, devices[0]),
        "scatter": lambda: list(map(torch.Tensor.to, inputs[0].chunk(len(devices)), devices)),
        "gather": lambda: _cat(inputs, devices[0]),
    }
    arguments: Any = (inputs[0], devices) if name in ("broadcast", "scatter") else (inputs,)
    return {OURS: functools.partial(getattr(pydevsync, name), *arguments), LOOP: loops[name]}


def _least_loads(count: int) -> dict[str, float]:
    """Return what the busiest link must carry, in units of one input."""
    return {
        "all_reduce": 2 * (count - 1) / count,
        "all_gather": count - 1,
        "reduce_scatter": (count - 1) / count,
        "all_to_all": (count - 1) / count,
        "broadcast": 1,
        "reduce": 1,
        "scatter": (count - 1) / count,
        "gather": count - 1,
    }


def _large(title: str, name: str, megabytes: int, target: float) -> Case:
    inputs = [torch.rand(megabytes << 18).to(device) for device in accelerators()]
    least = _least_loads(len(inputs))[name] * inputs[0].nbytes

    def span(work: Work) -> dict[str, float]:
        with timeline(peer_bandwidth=1) as line:
            work()
        return {FIGURE: line.span / least}

    return Case(
        title,
        _contenders(name, inputs),
        observe=span,
        observed_at_most={FIGURE: target},
        profile_memory=False,
    )


def _calls(work: Work) -> dict[str, float]:
    with traffic() as counts:
        work()
    return {"copies": counts.copies, "waits outside copies": counts.waits}


def eight_device_cases(config: Config) -> Iterator[Case | LazyCase]:
    names = list(_least_loads(8))
    relays = ["broadcast", "reduce"]
    sizes = [(name, 8, 2.1 if name in relays else 1.3) for name in names]
    sizes += [(name, 64, 1.3) for name in relays]
    for name, megabytes, target in [("reduce_scatter", 2, 1.3)] if config.quick else sizes:
        title = f"{name}, 8 x {megabytes} MB"
        yield LazyCase(title, functools.partial(_large, title, name, megabytes, target))
    inputs = [torch.rand(16).to(device) for device in accelerators()]
    for name in names[:1] if config.quick else names:
        contenders = _contenders(name, inputs)
        yield Case(f"{name}, 8 x 64 bytes", contenders, observe=_calls, profile_memory=False)
