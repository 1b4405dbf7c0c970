"""Runs one call whose operands are on several devices."""

import dataclasses
import re
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._align.calls import Call, can_move
from pydevsync._align.moves import Ledger, users_line
from pydevsync._backends import CPU
from pydevsync._errors import DeviceMismatch, describe
from pydevsync._transport.links import move

_ABOUT_DEVICES = re.compile(r"device|\bcpu\b|should be the same", re.IGNORECASE)


@dataclasses.dataclass
class Policy:
    strict: bool
    max_bytes: int
    fast_loss: bool
    align: bool = True
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    is_uninstalled: bool = False


def _size(tensor: Tensor) -> int:
    if tensor.is_sparse:
        return sum(map(_size, _torch_private.sparse_parts(tensor)))
    return tensor.numel() * tensor.element_size()


def _refusal(call: Call, problem: str) -> DeviceMismatch:
    operands = [f"  argument {key}: {describe(tensor)}" for key, tensor in call.operands()]
    file, line = users_line()
    shown = "\n".join(operands[:12] + ["  ..."] * (len(operands) > 12))
    return DeviceMismatch(
        f"auto_align: {call.name} at {file}:{line} has operands on different devices.\n\n"
        f"{shown}\n\n{problem} Nothing was written."
    )


def _may_be_legal(call: Call, tensors: list[Tensor]) -> bool:
    """torch takes a number from any device, and indices or lengths from the CPU, in many places."""
    if call.name == "__setitem__":
        return True
    bulk = [t for t in tensors if t.dim() and (not t.is_cpu or t.is_floating_point())]
    return len({tensor.device for tensor in bulk}) <= 1


def _check_meta(call: Call, tensors: list[Tensor], written: list[Tensor]) -> bool:
    """Whether the result has no values anyway. torch reads some meta operands as garbage."""
    if not any(tensor.is_meta for tensor in tensors):
        return False
    real = [tensor for tensor in tensors if not tensor.is_meta]
    indexed = tensors[0].is_meta and not any(t.is_floating_point() and t.dim() for t in real)
    if all(t.is_meta for t in written) and (written or indexed or not any(t.dim() for t in real)):
        return True
    raise _refusal(call, "One is on the meta device, so it has no values. Load it first.")


def _choose(call: Call, tensors: list[Tensor], written: list[Tensor]) -> torch.device:
    # The result of indexing may be a view, which must stay a view of the original.
    fixed = [t for t in tensors if not can_move(t)] + (
        tensors[:1] if call.name == "__getitem__" else []
    )
    if written:
        return max(written, key=lambda t: (not can_move(t), t.requires_grad, _size(t))).device
    if isinstance(generator := call.kwargs.get("generator"), torch.Generator):
        return torch.empty(0, device=generator.device).device
    if fixed:
        return fixed[0].device
    held: dict[torch.device, int] = {}
    for tensor in tensors:
        if not tensor.is_cpu:
            held[tensor.device] = held.get(tensor.device, 0) + _size(tensor)
    return max(held, key=held.__getitem__) if held else CPU


def _plan(call: Call, policy: Policy) -> torch.device | None:
    """Where the call is to run, or None if it is to run as it is. Raises if it cannot run."""
    tensors, written = [tensor for _, tensor in call.operands()], call.written()
    if len({tensor.device for tensor in tensors}) <= 1 or _check_meta(call, tensors, written):
        return None
    device = _choose(call, tensors, written)
    strays = [tensor for tensor in tensors if tensor.device != device]
    if policy.strict:
        raise _refusal(call, f'Move the operands on {strays[0].device} with .to("{device}").')
    for tensor in strays:
        if not can_move(tensor):
            raise _refusal(call, f"A {type(tensor).__name__} cannot be moved safely to {device}.")
        if _size(tensor) > policy.max_bytes:
            raise _refusal(
                call,
                f"Moving {describe(tensor)} to {device} would copy {_size(tensor):,} bytes at each "
                f"call, and max_bytes is {policy.max_bytes:,}. Move it there once, or raise the "
                "limit with auto_align(max_bytes=), install(max_bytes=) or "
                "`pydevsync run --max-bytes`.",
            )
        if any(tensor is other for other in written):
            learned = tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
            if learned or (tensor.numel() > 1 and 0 in tensor.stride()):
                raise _refusal(
                    call, f"It writes to {describe(tensor)}, which cannot be written back."
                )
    return device


def _run_on(call: Call, device: torch.device | None, policy: Policy) -> Any:
    if device is None:
        return call.run()
    copies: dict[int, tuple[Tensor, Tensor, int]] = {}

    def fetch(tensor: Tensor) -> Tensor:
        if tensor.device != device and id(tensor) not in copies:
            copy = move(tensor, device)
            copies[id(tensor)] = tensor, copy, _torch_private.version_of(copy)
            policy.ledger.add(call.name, tensor.device, device, _size(tensor))
        return copies[id(tensor)][1] if id(tensor) in copies else tensor

    result = call.run(fetch)
    written, originals = set(map(id, call.written())), {}
    for tensor, copy, version in copies.values():
        # A new version also betrays a write that nothing announced.
        if id(tensor) in written or _torch_private.version_of(copy) != version:
            target = tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)
            target.copy_(move(copy, tensor.device))
            policy.ledger.add(call.name, device, tensor.device, _size(copy))
            originals[id(copy)] = tensor
    if originals and isinstance(result, tuple):
        return type(result)([originals.get(id(item), item) for item in result])
    return originals.get(id(result), result)


def _run_as_it_is(call: Call) -> tuple[bool, Any]:
    """Whether torch accepts the call, and then its result. It checks devices before it writes."""
    tensors = [tensor for _, tensor in call.operands()]
    if len({tensor.device for tensor in tensors}) <= 1 or _check_meta(
        call, tensors, call.written()
    ):
        return True, call.run()
    if _may_be_legal(call, tensors):
        try:
            return True, call.run()
        except RuntimeError as error:
            if not _ABOUT_DEVICES.search(str(error)):
                raise
    return False, None


def _repair_elements(call: Call, elements: list[Call], policy: Policy) -> Any:
    def needs_plan(element: Call) -> bool:  # a step count or a scale may be on the CPU
        operands = [t for key, t in element.operands() if key == 0 or t.dim() or not t.is_cpu]
        return len({tensor.device for tensor in operands}) > 1

    places = [_plan(element, policy) if needs_plan(element) else None for element in elements]
    if all(place is None for place in places):
        return call.run()
    results = [
        _run_on(element, place, policy) for element, place in zip(elements, places, strict=True)
    ]
    if call.name.endswith("_"):
        return None if results[0] is None else call.args[0]
    return type(results[0])(result[0] for result in results)


def send_home(policy: Policy, name: str, value: Any, device: torch.device | None) -> Any:
    """For a result that must be on ``device``, such as a gradient."""
    repairs = policy.align and not policy.strict
    if not (repairs and isinstance(value, Tensor)) or device is None or device == value.device:
        return value
    policy.ledger.add(name, value.device, device, _size(value))
    return move(value, device)


def repair(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], policy: Policy) -> Any:
    call = Call(func, args, kwargs)
    if call.is_left_alone:
        return call.run()
    if (elements := call.by_element()) is not None:
        return _repair_elements(call, elements, policy)
    accepted, result = _run_as_it_is(call)
    return result if accepted else _run_on(call, _plan(call, policy), policy)
