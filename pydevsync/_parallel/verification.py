"""Runs a batch on one device and on all, and explains how the two differ."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pydevsync import _tree
from pydevsync._backends import CPU
from pydevsync._batches.hints import Replicated, Split
from pydevsync._batches.sandbox import host_generators_kept
from pydevsync._migration import migrate_tensors
from pydevsync._parallel.batch_norms import BatchNorms
from pydevsync._parallel.calls import CALLER, Args, Kwargs
from pydevsync._parallel.copying import ModelCopy
from pydevsync._parallel.object_graph import ObjectGraph
from pydevsync._parallel.quantized import is_quantized_weight
from pydevsync._parallel.weights import with_class_of

if TYPE_CHECKING:
    from pydevsync._parallel.data_parallel import DataParallel

# The leaves of an output and the gradients of the parameters, by the names that a report uses.
_Results = dict[str, object]
_GRADIENT_PREFIX = "gradient of "
_SPLIT_CALL = "the split call"  # the name under which an error of that call is reported

# The errors that rounding explains. The first two are relative to a tensor's largest element.
_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.05
_ABSOLUTE_TOLERANCE = 1e-6
# A gradient that is zero in theory, as that of a key's bias is, holds the rounding errors of terms
# that are as large as the other gradients. So this share of the largest is added to its scale.
_SHARE_OF_LARGEST_GRADIENT = 1e-3


@dataclasses.dataclass(frozen=True)
class Verification:
    """The report of ``DataParallel.verify``. It is true if nothing differs.

    Attributes:
        differences: A line for each output or gradient that differs from that of one device.
        cause: The likely reason, or None if nothing differs.
    """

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


def verify(
    wrapper: "DataParallel", devices: list[torch.device], args: Args, kwargs: Kwargs
) -> Verification:
    """Compare a call on the first of the devices with the same call on all of them."""
    is_autocast = torch.is_autocast_enabled(devices[0].type)
    with _random_state_kept(devices), warnings.catch_warnings(), torch.enable_grad():
        warnings.filterwarnings("ignore", f"{CALLER}: ")
        expected = _run_copy(wrapper, devices[:1], args, kwargs, expected={})
        try:
            actual = _run_copy(wrapper, devices, args, kwargs, expected=expected)
            differences = _compare(expected, actual, is_autocast=is_autocast)
        except Exception as error:
            differences = {_SPLIT_CALL: f"raised {type(error).__name__}: {error}"}
        if not differences:
            return Verification([], None)
        repeated = _run_copy(wrapper, devices[:1], args, kwargs, expected={})
        is_random = bool(_compare(expected, repeated, is_autocast=is_autocast))
    cause = _likely_cause(wrapper.module, differences, expected, is_random=is_random)
    return Verification([f"{name}: {text}" for name, text in differences.items()], cause)


def _likely_cause(
    model: nn.Module, differences: dict[str, str], expected: _Results, *, is_random: bool
) -> str:
    if _SPLIT_CALL in differences:
        return "an argument or an output needs Split or Replicated."
    if is_random:
        return "the model is random, as with dropout. Call .eval() to compare the rest."
    if BatchNorms(list(model.modules())).warning():
        return "batch norm in training sees only its chunk."
    outputs = [expected.get(name) for name in differences if not name.startswith(_GRADIENT_PREFIX)]
    if outputs and all(map(_is_scalar, outputs)):
        return (
            "a scalar is combined in another way than the model reduces it. Choose scalars='mean', "
            "'sum', or a function that counts a chunk's labels."
        )
    return "the model relates rows to each other, or an argument needs Split or Replicated."


def _is_scalar(value: object) -> bool:
    return getattr(value, "ndim", None) == 0


@contextlib.contextmanager
def _random_state_kept(devices: list[torch.device]) -> Iterator[None]:
    indices = [device.index for device in devices if device.index is not None]
    device_type = devices[0].type if indices else "cpu"
    with host_generators_kept(), torch.random.fork_rng(indices, device_type=device_type):
        yield


def _clone_weight(tensor: Tensor) -> Tensor:
    """Return a new leaf with the values, class and attributes of one of the model's tensors."""
    clone = tensor.detach().clone()
    if is_quantized_weight(tensor):
        clone = with_class_of(tensor, clone).requires_grad_(tensor.requires_grad)
    elif isinstance(tensor, nn.Parameter):
        clone = nn.Parameter(clone, requires_grad=tensor.requires_grad)
    vars(clone).update(vars(tensor))
    return clone


def _clone_arguments(tree: object) -> Any:
    """Return the arguments with tensors of their own, also inside hints."""
    leaves, spec = _tree.flatten(tree, "verify", "arguments")
    clones: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, (Split, Replicated)):
            clones.append(dataclasses.replace(leaf, value=_clone_arguments(leaf.value)))
        elif isinstance(leaf, Tensor):
            clones.append(leaf.detach().clone())
        else:
            clones.append(leaf)
    return _tree.unflatten(spec, clones)


def _isolated_copy(wrapper: "DataParallel", devices: list[torch.device]) -> "DataParallel":
    """Return a wrapper around a model of its own, which may be changed freely."""
    object_graph = ObjectGraph(wrapper.module, devices[0], is_isolated=True)
    tensors = {
        tensor_id: _clone_weight(tensor) for tensor_id, tensor in object_graph.tensors.items()
    }
    wrapper_copy = copy.copy(wrapper)
    model_copy = ModelCopy(object_graph, devices[0], tensors).root
    # A shallow copy shares the dict of its children, so assigning ``module`` would change both.
    vars(wrapper_copy)["_modules"] = vars(wrapper)["_modules"] | {"module": model_copy}
    device_ids: list[Any] = devices
    wrapper_copy.device_ids = device_ids
    wrapper_copy.gather_outputs = True
    # It splits and merges as the wrapper has learned to, and runs no trial of its own.
    wrapper_copy._batching_keywords = wrapper._batching_keywords | {"check": False}
    wrapper_copy._runtime.batching = wrapper._runtime.batching
    return wrapper_copy


def _run_copy(
    wrapper: "DataParallel",
    devices: list[torch.device],
    args: Args,
    kwargs: Kwargs,
    *,
    expected: _Results,
) -> _Results:
    """Return the outputs of a copy, and the gradients of a fixed random sum of them, on the CPU.

    Args:
        expected: The results of one device, if they are known. They say which outputs are scalars.
    """
    wrapper_copy = _isolated_copy(wrapper, devices)
    args, kwargs = _clone_arguments((args, kwargs))
    output = migrate_tensors(wrapper_copy(*args, **kwargs), CPU)
    leaves, spec = _tree.flatten(output, "verify", "output")

    results: _Results = {}
    generator = torch.Generator().manual_seed(0)
    total = torch.zeros((), device=CPU)
    for index, leaf in enumerate(leaves):
        name = "output" + _tree.path_of(spec, index)
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            if _is_scalar(expected.get(name)):
                leaf = leaf.mean()  # stacked scalars are compared as their users take them
            weights = torch.rand(leaf.shape, generator=generator, device=CPU) + 0.5
            total = total + (leaf * weights).where(leaf.isfinite(), 0).sum()
        results[name] = leaf
    if total.requires_grad:
        total.backward()
    gradients = {
        _GRADIENT_PREFIX + name: parameter.grad
        for name, parameter in wrapper_copy.module.named_parameters()
    }
    return results | migrate_tensors(gradients, CPU)


def _widened(tensor: Tensor) -> Tensor:
    """Return the values as a dense tensor, in a dtype that serves for any other."""
    return tensor.detach().to_dense().to(torch.complex128)


def _largest_magnitude(tensor: Tensor) -> float:
    finite = _widened(tensor).abs().nan_to_num(nan=0, posinf=0)
    return finite.max().item() if finite.numel() > 0 else 0.0


def _compare(expected: _Results, actual: _Results, *, is_autocast: bool) -> dict[str, str]:
    """Return a description of each result that differs, by its name."""
    gradient_magnitudes = [
        _largest_magnitude(value)
        for name, value in expected.items()
        if name.startswith(_GRADIENT_PREFIX) and isinstance(value, Tensor)
    ]
    gradient_scale = _SHARE_OF_LARGEST_GRADIENT * max(gradient_magnitudes, default=0.0)
    differences = {}
    for name in expected | actual:
        text = _describe_difference(
            expected.get(name),
            actual.get(name),
            is_autocast=is_autocast,
            extra_scale=gradient_scale if name.startswith(_GRADIENT_PREFIX) else 0.0,
        )
        if text is not None:
            differences[name] = text
    return differences


def _describe_difference(
    expected: object, actual: object, *, is_autocast: bool, extra_scale: float
) -> str | None:
    """Describe how two results differ, or return None if rounding explains it."""
    if not (isinstance(expected, Tensor) and isinstance(actual, Tensor)):
        if _tree.equal(expected, actual):
            return None
        return f"{expected!r:.40} on one device, but {actual!r:.40}"
    if expected.shape != actual.shape:
        return f"shape {tuple(expected.shape)} on one device, but {tuple(actual.shape)}"
    is_low_precision = is_autocast or expected.element_size() < 4
    tolerance = _LOW_PRECISION_TOLERANCE if is_low_precision else _TOLERANCE
    scale = _largest_magnitude(expected)
    expected = _widened(expected)
    actual = _widened(actual)
    is_same = (expected == actual) | (expected.isnan() & actual.isnan())
    if is_same.all():
        return None
    error = (expected - actual).abs()[~is_same].max()
    if error <= tolerance * (scale + extra_scale) + _ABSOLUTE_TOLERANCE:
        return None
    return f"differs by {error:.3g} (of {scale:.3g})"
