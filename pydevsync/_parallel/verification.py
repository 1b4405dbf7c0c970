"""Runs a batch on one device and on all, and explains how the two differ."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pydevsync import _tree
from pydevsync._backends import CPU
from pydevsync._batches.sandbox import host_generators_kept
from pydevsync._migration import migrate_tensors
from pydevsync._parallel.batch_norms import BatchNorms
from pydevsync._parallel.copying import Copy
from pydevsync._parallel.quantized import is_quantized_weight
from pydevsync._parallel.survey import ObjectGraph
from pydevsync._parallel.weights import posing_as


@dataclasses.dataclass(frozen=True)
class Verification:
    """True if nothing differs. ``differences`` has a line for each output or gradient that does."""

    differences: list[str]
    cause: str | None

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return "Outputs and gradients are the same as on one device."
        return "\n".join([*self.differences, f"Likely cause: {self.cause}"])


@contextlib.contextmanager
def _random_state_kept(devices: list[torch.device]) -> Iterator[None]:
    indices = [device.index for device in devices if device.index is not None]
    device_type = devices[0].type if indices else "cpu"
    with host_generators_kept(), torch.random.fork_rng(indices, device_type=device_type):
        yield


def _isolated_copy(wrapper: Any, devices: list[torch.device]) -> Any:
    """Return a wrapper around a model of its own, which may be changed freely."""
    survey = ObjectGraph(wrapper.module, devices[0], is_isolated=True)
    tensors = {}
    for key, tensor in survey.tensors.items():
        tensors[key] = tensor.detach().clone()
        if is_quantized_weight(tensor):
            tensors[key] = posing_as(tensor, tensors[key]).requires_grad_(tensor.requires_grad)
        elif isinstance(tensor, nn.Parameter):
            tensors[key] = nn.Parameter(tensors[key], tensor.requires_grad)
        vars(tensors[key]).update(vars(tensor))
    made = copy.copy(wrapper)
    model = Copy(survey, devices[0], tensors).root
    vars(made)["_modules"] = vars(wrapper)["_modules"] | {"module": model}
    made.device_ids = devices
    made.gather_outputs = True
    # It cuts and merges as the wrapper has learned to, and runs no trial of its own.
    made._batching_keywords = wrapper._batching_keywords | {"check": False}
    made._runtime.batching = wrapper._runtime.batching
    return made


def _results(wrapper: Any, args: Any, kwargs: Any, like: dict[str, Any]) -> dict[str, Any]:
    """Return the outputs and the gradients of a fixed random sum of them, by name, on the CPU."""
    leaves, shape = _tree.flatten((args, kwargs), "verify", "arguments")
    args, kwargs = _tree.unflatten(shape, [_own(leaf) for leaf in leaves])
    leaves, shape = _tree.flatten(
        migrate_tensors(wrapper(*args, **kwargs), CPU), "verify", "output"
    )
    results = {"output" + _tree.path_of(shape, index): leaf for index, leaf in enumerate(leaves)}
    generator, total = torch.Generator().manual_seed(0), torch.zeros((), device=CPU)
    for name, value in results.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            # Stacked scalars are compared as their users take them.
            if getattr(like.get(name), "ndim", None) == 0:
                value = results[name] = value.mean()
            weights = torch.rand(value.shape, generator=generator, device=CPU) + 0.5
            total = total + (value * weights).where(value.isfinite(), 0).sum()
    if total.requires_grad:
        total.backward()
    gradients = {f"gradient of {name}": p.grad for name, p in wrapper.module.named_parameters()}
    return results | migrate_tensors(gradients, CPU)


def _own(leaf: Any) -> Any:
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):  # a hint
        inner, shape = _tree.flatten(vars(leaf)["value"], "verify", "arguments")
        return dataclasses.replace(leaf, value=_tree.unflatten(shape, list(map(_own, inner))))
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _largest(tensor: Tensor) -> float:
    finite = tensor.detach().to_dense().to(torch.complex128).abs().nan_to_num(0, 0)
    return finite.max().item() if finite.numel() else 0.0


def _difference(one: Any, many: Any, *, is_lowered: bool, scale_of_terms: float) -> str | None:
    """Describe how two results differ, if they do by more than rounding."""
    if not (isinstance(one, Tensor) and isinstance(many, Tensor)):
        return None if _tree.equal(one, many) else f"{one!r:.40} on one device, but {many!r:.40}"
    if one.shape != many.shape:
        return f"shape {tuple(one.shape)} on one device, but {tuple(many.shape)}"
    tolerance = 0.05 if is_lowered or one.element_size() < 4 else 1e-3
    scale = _largest(one)
    one = one.detach().to_dense().to(torch.complex128)
    many = many.detach().to_dense().to(torch.complex128)
    same = (one == many) | (one.isnan() & many.isnan())
    if same.all():
        return None
    error = (one - many).abs()[~same].max()
    if error <= tolerance * (scale + 1e-3 * scale_of_terms) + 1e-6:
        return None
    return f"differs by {error:.3g} (of {scale:.3g})"


def _compare(one: dict[str, Any], many: dict[str, Any], is_lowered: bool) -> dict[str, str]:
    # A gradient that is zero in theory, as that of a key's bias is, holds the rounding errors of
    # terms that are as large as the other gradients.
    gradients = {name: value for name, value in one.items() if name.startswith("gradient")}
    largest = max((_largest(value) for value in gradients.values() if value is not None), default=0)
    found = {}
    for name in one | many:
        text = _difference(
            one.get(name),
            many.get(name),
            is_lowered=is_lowered,
            scale_of_terms=largest if name in gradients else 0.0,
        )
        if text is not None:
            found[name] = text
    return found


def verify(wrapper: Any, devices: list[torch.device], args: Any, kwargs: Any) -> Verification:
    is_lowered = torch.is_autocast_enabled(devices[0].type)
    with _random_state_kept(devices), warnings.catch_warnings(), torch.enable_grad():
        warnings.filterwarnings("ignore", "DataParallel: ")
        one = _results(_isolated_copy(wrapper, devices[:1]), args, kwargs, {})
        try:
            found = _compare(
                one, _results(_isolated_copy(wrapper, devices), args, kwargs, one), is_lowered
            )
        except Exception as error:
            found = {"the split call": f"raised {type(error).__name__}: {error}"}
        if not found:
            return Verification([], None)
        is_random = _compare(
            one, _results(_isolated_copy(wrapper, devices[:1]), args, kwargs, {}), is_lowered
        )
    outputs = [one.get(name) for name in found if not name.startswith("gradient")]
    if "the split call" in found:
        cause = "an argument or an output needs Split or Replicated."
    elif is_random:
        cause = "the model is random, as with dropout. Call .eval() to compare the rest."
    elif BatchNorms(list(wrapper.module.modules())).warning():
        cause = "batch norm in training sees only its chunk."
    elif outputs and all(getattr(output, "ndim", None) == 0 for output in outputs):
        cause = (
            "a scalar is combined in another way than the model reduces it. Choose scalars='mean', "
            "'sum', or a function that counts a chunk's labels."
        )
    else:
        cause = "the model relates rows to each other, or an argument needs Split or Replicated."
    return Verification([f"{name}: {text}" for name, text in found.items()], cause)
