"""Runs every kernel and collective on this machine's devices, against float64 on the CPU."""

import functools
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pydevsync import _settings
from pydevsync._backends import CPU, backend_for
from pydevsync._backends.interface import OPS
from pydevsync._collectives import functions
from pydevsync._devices import accelerators, lacked_dtypes
from pydevsync._errors import dtype_name
from pydevsync._loss.cross_entropy import cross_entropy
from pydevsync._loss.linear import linear_cross_entropy
from pydevsync._loss.sharded import sharded_cross_entropy
from pydevsync._migration import migrate
from pydevsync._transport import health

Check = tuple[str, Callable[[], None]]
Devices = Sequence[torch.device]

_TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 2e-2, torch.float16: 2e-3}
_EXACT_OPS: dict[str, Any] = dict(
    zip(OPS, (torch.sum, torch.mean, torch.amax, torch.amin, torch.prod), strict=True)
)
# One that travels packed, and one that travels alone and is reduced in pieces.
_SHAPES = ((19, 5), (67, 8209))


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = (actual.detach().to(CPU).double() - expected).abs().max().item()
    if not error <= _TOLERANCE[actual.dtype] * expected.abs().max().item():
        raise AssertionError(f"the result on {actual.device} is wrong by {error:.3g}")


def _random(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A tensor, and its values in float64 on the CPU."""
    values = (torch.rand(shape) + 0.5).to(dtype)
    return values.to(device), values.to(torch.float64, copy=True)


def _compare_losses(loss: Tensor, expected: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    _compare(loss, expected)
    (loss * 4096).backward()
    (expected * 4096).backward()
    for tensor, exact in pairs:
        assert tensor.grad is not None and exact.grad is not None
        _compare(tensor.grad, exact.grad)


def _loss(device: torch.device, others: torch.device, dtype: torch.dtype) -> None:
    for shape, smoothing in itertools.product(
        [(5, 50_257), (900, 37), (2, 21, 33, 31)], (0.0, 0.1)
    ):
        logits, exact = (tensor.requires_grad_() for tensor in _random(shape, dtype, device))
        labels = torch.randint(shape[1], shape[:1] + shape[2:])
        labels[0] = -100
        loss = cross_entropy(logits, labels.to(others), label_smoothing=smoothing)
        expected = F.cross_entropy(exact, labels, label_smoothing=smoothing)
        _compare_losses(loss, expected, (logits, exact))


def _head(device: torch.device, others: torch.device, dtype: torch.dtype) -> None:
    """Fused, and then with its classes split between the two devices."""
    labels = torch.randint(1001, (300,))
    for fused in (True, False):
        pairs = [_random((300, 8), dtype, others), _random((1001, 8), dtype, device)]
        (x, exact_x), (w, exact_w) = ([t.sub_(1).requires_grad_() for t in pair] for pair in pairs)
        if fused:
            loss = linear_cross_entropy(x, w, labels)
        else:
            shards = [x @ migrate(w[:333], others).t(), migrate(x, device) @ w[333:].t()]
            loss = sharded_cross_entropy(shards, labels, dim=1)
        expected = F.cross_entropy(exact_x @ exact_w.t(), labels)
        _compare_losses(loss, expected, (x, exact_x), (w, exact_w))


def _migration(source: torch.device, target: torch.device, dtype: torch.dtype) -> None:
    pairs = [_random(shape, dtype, source) for shape in (*_SHAPES, (3,), (1, 7))]
    for cast in (None, torch.float32, torch.bfloat16):
        moved = migrate([tensor for tensor, _ in pairs], target, dtype=cast)
        for tensor, (_, exact) in zip(moved, pairs, strict=True):
            _compare(tensor, exact.to(tensor.dtype).double())


def _collective(name: str, devices: Devices, dtype: torch.dtype, op: str = "") -> None:
    count = len(devices)
    for shape in _SHAPES:
        inputs, exact = zip(*(_random(shape, dtype, device) for device in devices), strict=True)
        whole = _EXACT_OPS[op](torch.stack(exact), 0) if op else torch.cat(exact, 1)
        expected: Sequence[Tensor] = [whole] * count
        if name == "broadcast":
            results, expected = functions.broadcast(inputs[0], devices), [exact[0]] * count
        elif name == "scatter":
            results, expected = functions.scatter(inputs[0], devices), exact[0].tensor_split(count)
        elif name == "all_to_all":
            results, expected = functions.all_to_all(inputs, cat_dim=1), whole.tensor_split(count)
        else:
            results = getattr(functions, name)(inputs, **({"op": op} if op else {"dim": 1}))
            expected = whole.tensor_split(count) if name == "reduce_scatter" else expected
        for result, wanted in zip(
            [results] if isinstance(results, Tensor) else results, expected, strict=False
        ):
            if wanted.numel():
                _compare(result, wanted)


def _checks(devices: Devices) -> Iterator[Check]:
    group = devices[1:] if len(devices) > 2 else [*devices, devices[-1]]
    for dtype in _TOLERANCE:
        if any(dtype in lacked_dtypes(device) for device in devices):
            continue
        kind = dtype_name(dtype)
        for before, device in zip([devices[-1], *devices], devices, strict=False):
            yield f"head, {kind}, {device}", functools.partial(_head, device, before, dtype)
            yield f"loss, {kind}, {device}", functools.partial(_loss, device, before, dtype)
        for a, b in itertools.product(devices, repeat=2):
            yield f"migrate, {kind}, {a} to {b}", functools.partial(_migration, a, b, dtype)
        for name in ("broadcast", "scatter", "gather", "all_gather", "all_to_all"):
            yield f"{name}, {kind}", functools.partial(_collective, name, group, dtype)
        for name, op in itertools.product(("reduce", "all_reduce", "reduce_scatter"), OPS):
            yield f"{name}, {op}, {kind}", functools.partial(_collective, name, group, dtype, op)


def _link(source: torch.device, target: torch.device) -> str:
    data = torch.ones(8 << 20, device=source)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        migrate(data, target)[-1].item()
        seconds.append(time.perf_counter() - start)
    route = "direct"
    if CPU not in (source, target):
        if fault := health.fault_of(source, target):
            route = f"through the host: {fault}"
        elif health.kernels_reach(source, [target]):
            route = "direct, with peer kernels"
    return f"{source!s:8} {target!s:8} {data.nbytes / min(seconds) / 1e9:6.1f}  {route}"


def selftest() -> int:
    """Prints the report, and returns the exit status: 0 if every result was right."""
    devices = [CPU, *accelerators()]
    print(f"torch {torch.__version__}, peer kernels {'on' if _settings.peer_kernels() else 'off'}")
    for device in devices:
        model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        print(f"{device}{model}: {backend_for(device).name} kernels")
    torch.manual_seed(0)
    checks, failures = list(_checks(devices)), []
    links: list[str] = []
    for pair in itertools.permutations(devices, 2):
        checks.append(
            (
                f"link {pair[0]} to {pair[1]}",
                functools.partial(lambda p: links.append(_link(*p)), pair),
            )
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pydevsync: copies from")  # the table says it
        for number, (name, check) in enumerate(checks, 1):
            print(f"\r{number}/{len(checks)} {name:50}", end="", file=sys.stderr, flush=True)
            try:
                check()
            except Exception as error:
                failures.append(f"FAILED {name}: {error}")
    print(file=sys.stderr)
    if links:
        print("\nfrom     to         GB/s  route", *links, sep="\n")
    print("", *failures, f"{len(checks) - len(failures)} of {len(checks)} checks passed", sep="\n")
    return int(bool(failures))
