"""How well each collective uses the links of eight devices, and what a tiny one costs the host.

"8 x 8 MiB" means that each of eight virtual devices has an input of that size; for `broadcast` and
`scatter`, only the first has. The peer is a loop of torch's `.to()` copies. On real GPUs a torch
user would call NCCL, which cannot run on virtual devices.

For a large case, `pydevsync.testing.timeline` simulates devices that each send one copy and receive
one copy at a time. Its time is given over the least that the busiest link allows, so 1 is the best.
This bounds the overlap, and predicts no seconds.

A tiny case shows the host's time, to which our checks and autograd function add, and counts the
copies and any other waits.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from case import OURS, Case, Config, Contenders, Figures, LazyCase, Work
from torch import Tensor

import pydevsync
from families import make_vector
from pydevsync._devices import accelerators
from pydevsync.testing import timeline, traffic

LOOP = "a loop of torch's copies"
OVER_LEAST_TIME = "times the least possible time (simulated)"

_DEVICES = 8
_OTHERS_SHARE = (_DEVICES - 1) / _DEVICES
# By collective, what the busiest link must carry, in units of one input.
_LEAST_LOADS = {
    "all_reduce": 2 * _OTHERS_SHARE,
    "all_gather": _DEVICES - 1,
    "reduce_scatter": _OTHERS_SHARE,
    "all_to_all": _OTHERS_SHARE,
    "broadcast": 1,
    "reduce": 1,
    "scatter": _OTHERS_SHARE,
    "gather": _DEVICES - 1,
}
# These pass pieces from device to device, so they come near the least time only with many pieces.
_RELAYED = ("broadcast", "reduce")
_TARGET = 1.3
_TARGET_WITH_FEW_PIECES = 2.1


def _cat_on(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.cat([tensor.to(device) for tensor in tensors])


def _sum_on(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    return functools.reduce(torch.add, (tensor.to(device) for tensor in tensors))


def _make_contenders(collective: str, inputs: list[Tensor]) -> Contenders:
    devices = accelerators()

    def broadcast(tensor: Tensor) -> list[Tensor]:
        return [tensor.to(device, copy=True) for device in devices]

    def scatter(tensor: Tensor) -> list[Tensor]:
        chunks = tensor.chunk(_DEVICES)
        return [chunk.to(device) for chunk, device in zip(chunks, devices, strict=True)]

    def exchange(combine: Callable[[Sequence[Tensor], torch.device], Tensor]) -> list[Tensor]:
        """Combine chunk i of every input on device i."""
        chunks_by_device = zip(*(tensor.chunk(_DEVICES) for tensor in inputs), strict=True)
        return [
            combine(chunks, device)
            for chunks, device in zip(chunks_by_device, devices, strict=True)
        ]

    loops: dict[str, Work] = {
        "all_reduce": lambda: broadcast(_sum_on(inputs, devices[0])),
        "all_gather": lambda: [_cat_on(inputs, device) for device in devices],
        "reduce_scatter": lambda: exchange(_sum_on),
        "all_to_all": lambda: exchange(_cat_on),
        "broadcast": lambda: broadcast(inputs[0]),
        "reduce": lambda: _sum_on(inputs, devices[0]),
        "scatter": lambda: scatter(inputs[0]),
        "gather": lambda: _cat_on(inputs, devices[0]),
    }
    our_function = getattr(pydevsync, collective)
    if collective in ("broadcast", "scatter"):
        our_work = functools.partial(our_function, inputs[0], devices)
    else:
        our_work = functools.partial(our_function, inputs)
    return {OURS: our_work, LOOP: loops[collective]}


def _defer_large_case(collective: str, *, mebibytes: int, at_most: float) -> LazyCase:
    name = f"{collective}, {_DEVICES} x {mebibytes} MiB"
    least_bytes = _LEAST_LOADS[collective] * (mebibytes << 20)

    def simulate(work: Work) -> Figures:
        # At one byte a second, the span is a count of bytes.
        with timeline(peer_bandwidth=1) as simulation:
            work()
        return {OVER_LEAST_TIME: simulation.span / least_bytes}

    def build() -> Case:
        inputs = [make_vector(mebibytes).to(device) for device in accelerators()]
        return Case(
            name,
            _make_contenders(collective, inputs),
            profile_memory=False,
            observe=simulate,
            observed_at_most={OVER_LEAST_TIME: at_most},
        )

    return LazyCase(name, build)


def _count_copies_and_waits(work: Work) -> Figures:
    with traffic() as counts:
        work()
    return {"copies between devices": counts.copies, "waits outside copies": counts.waits}


def _make_tiny_case(collective: str) -> Case:
    inputs = [torch.rand(16).to(device) for device in accelerators()]
    return Case(
        f"{collective}, {_DEVICES} x {inputs[0].nbytes} bytes",
        _make_contenders(collective, inputs),
        profile_memory=False,
        observe=_count_copies_and_waits,
    )


def eight_device_cases(config: Config) -> Iterator[Case | LazyCase]:
    if config.quick:
        yield _defer_large_case("reduce_scatter", mebibytes=2, at_most=_TARGET)
        yield _make_tiny_case("all_reduce")
        return
    for collective in _LEAST_LOADS:
        at_most = _TARGET_WITH_FEW_PIECES if collective in _RELAYED else _TARGET
        yield _defer_large_case(collective, mebibytes=8, at_most=at_most)
    for collective in _RELAYED:
        yield _defer_large_case(collective, mebibytes=64, at_most=_TARGET)
    for collective in _LEAST_LOADS:
        yield _make_tiny_case(collective)
