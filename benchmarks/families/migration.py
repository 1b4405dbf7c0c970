"""The time of `migrate`, which moves or casts all the tensors in a nested container.

On the CPU alone nothing can travel, so there it casts float32 to bf16. Most of the lead on a large
cast comes from how the result's memory is allocated.

- The peers are a loop of `.to()` calls, accelerate's `send_to_device` and `TensorDict.to`. For
  many small tensors there is also one flattened buffer for each dtype. That returns views of the
  buffer, while our results are separate tensors.
- "Bytes of Python objects" is the peak that `tracemalloc` sees, which leaves out the tensors' data.
- Virtual devices count copies and bytes. Packing small tensors into few copies pays where a copy
  has a latency, which a virtual device's has not.
"""

import collections
import tracemalloc
from collections.abc import Callable, Iterator, Mapping

import torch
from case import OURS, Case, Config, Contenders, Figures, Work
from torch import Tensor

import pydevsync
from families import FLATTENED, count_transfers, if_installed, make_vector
from families.flattening import flatten, unflatten
from pydevsync._devices import accelerators

LOOP = "a .to() loop"
ACCELERATE = "accelerate"
TENSORDICT = "tensordict"

Batch = Mapping[str, Tensor]
Move = Callable[[Batch, torch.device], Batch]

_HOST = torch.device("cpu")
_DTYPES = (torch.float32, torch.int64, torch.bfloat16)


def _move_each(batch: Batch, device: torch.device) -> Batch:
    return {key: tensor.to(device) for key, tensor in batch.items()}


def _move_flattened(batch: Batch, device: torch.device) -> Batch:
    groups: dict[torch.dtype, dict[str, Tensor]] = collections.defaultdict(dict)
    for key, tensor in batch.items():
        groups[tensor.dtype][key] = tensor
    moved = dict(batch)  # so that the keys keep their order
    for group in groups.values():
        tensors = list(group.values())
        views = unflatten(flatten(tensors).to(device), like=tensors)
        moved.update(zip(group, views, strict=True))
    return moved


def _move_with_accelerate(batch: Batch, device: torch.device) -> Batch:
    from accelerate.utils import send_to_device

    return send_to_device(batch, device)


def _move_with_tensordict(batch: Batch, device: torch.device) -> Batch:
    from tensordict import TensorDict

    return TensorDict(dict(batch.items())).to(device, non_blocking=False)


def _make_move_case(name: str, batch: Batch, route: list[torch.device]) -> Case:
    """Return a case that moves ``batch`` to each device of ``route`` in turn."""

    def make_work(move: Move) -> Work:
        def work() -> Batch:
            moved = batch
            for device in route:
                moved = move(moved, device)
            return moved

        return work

    contenders: Contenders = {
        OURS: make_work(pydevsync.migrate),
        LOOP: make_work(_move_each),
        ACCELERATE: if_installed(make_work(_move_with_accelerate), "accelerate"),
        TENSORDICT: if_installed(make_work(_move_with_tensordict), "tensordict"),
    }
    if len(batch) > 1:
        contenders[FLATTENED] = make_work(_move_flattened)
    return Case(name, contenders)


def _make_small_tensors(count: int, device: torch.device) -> Batch:
    return {
        f"t{index}": (torch.rand(64) * 9).to(device, _DTYPES[index % len(_DTYPES)])
        for index in range(count)
    }


def _make_cast_case(name: str, tensors: list[Tensor]) -> Case:
    contenders: Contenders = {
        OURS: lambda: pydevsync.migrate(tensors, tensors[0].device, dtype=torch.bfloat16),
        LOOP: lambda: [tensor.to(torch.bfloat16) for tensor in tensors],
    }
    if len(tensors) > 1:
        contenders[FLATTENED] = lambda: unflatten(flatten(tensors).to(torch.bfloat16), like=tensors)
    return Case(f"{name}, cast to bf16", contenders)


def _make_large_case(device: torch.device, mebibytes: int) -> Case:
    tensor = make_vector(mebibytes)
    name = f"one tensor of {mebibytes} MiB"
    if device == _HOST:
        case = _make_cast_case(name, [tensor])
    else:
        case = _make_move_case(f"{name}, host to device", {"x": tensor}, [device])
    case.targets[LOOP] = 0.97
    return case


def _make_many_casts_case(device: torch.device, count: int) -> Case:
    def measure_python_bytes(work: Work) -> Figures:
        tracemalloc.start()
        work()
        _current, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return {"bytes of Python objects for each tensor": peak / count}

    tensors = [torch.rand(16, device=device) for _ in range(count)]
    case = _make_cast_case(f"{count} tensors of 16 elements", tensors)
    case.observe = measure_python_bytes
    case.profile_memory = False
    if count == 1000:
        case.targets[LOOP] = 1
    return case


def cases(config: Config) -> Iterator[Case]:
    device = config.device
    if device != _HOST:
        name = "1000 tensors of 64 elements in 3 dtypes, to the device and back"
        case = _make_move_case(name, _make_small_tensors(1000, _HOST), [device, _HOST])
        case.targets = {LOOP: 3, ACCELERATE: 1}
        yield case
    yield _make_large_case(device, mebibytes=16 if config.quick else 256)
    counts = (1000,) if config.quick else (1000, 10_000, 100_000)
    for count in counts:
        yield _make_many_casts_case(device, count)


def virtual_cases(config: Config) -> Iterator[Case]:
    source, destination, *_ = accelerators()
    mebibytes = 4 if config.quick else 64
    batches = {
        "240 tensors of 64 elements in 3 dtypes": _make_small_tensors(240, source),
        f"one tensor of {mebibytes} MiB": {"x": make_vector(mebibytes).to(source)},
    }
    for name, batch in batches.items():
        case = _make_move_case(f"{name}, to another device", batch, [destination])
        case.observe = count_transfers
        yield case
