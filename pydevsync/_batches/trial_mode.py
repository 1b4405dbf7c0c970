"""The dispatch mode under which a trial runs the model.

It takes away what would make chunks differ although the cut is right: random numbers, a batch's
statistics, and 16-bit rounding. It also keeps what each write replaces, so that it can be undone.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._batches import bounds, constants

# A loop that draws until it gets another number would never end on constants.
MAX_DRAWS = 20_000

_SIXTEEN_BIT = (torch.float16, torch.bfloat16)
_BATCH_NORMS = (
    "native_batch_norm",
    "native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)
# A mean and a variance for each batch norm layer.
Statistics = dict[tuple[int, int], tuple[Tensor, Tensor]]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _SIXTEEN_BIT else value
    if isinstance(value, (list, tuple)):
        return [_widened(item) for item in value]
    if isinstance(value, torch.dtype) and value in _SIXTEEN_BIT:
        return torch.float32
    return value


def _address(tensor: Tensor | None) -> int:
    """Return the address of a tensor's storage, or 0 if it has none of its own."""
    if tensor is None or _torch_private.has_own_dispatch(tensor):
        return 0
    return tensor.untyped_storage().data_ptr() if _torch_private.has_storage(tensor) else 0


def _products_may_use_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


class Run:
    """One pass through the model.

    Attributes:
        precision: The coarsest arithmetic that it has used: ``"full"``, ``"tf32"`` or ``"16-bit"``.
    """

    def __init__(self, *, widens: bool, statistics: Statistics) -> None:
        self._widens = widens
        self._statistics = statistics
        self._own_storages: set[int] = set()
        self._overwritten: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}
        self._draws = 0
        self.precision = "full"

    def written(self) -> dict[object, Tensor]:
        """Return the tensors that it has written and not made, by their places in memory."""
        return {region: alias for region, (alias, _) in self._overwritten.items()}

    def undo_writes(self) -> None:
        for alias, values in reversed(self._overwritten.values()):
            alias.copy_(values)
        self._overwritten.clear()

    def _keep(self, value: Any) -> None:
        """Keep the values of tensors that are about to be written, unless this run made them."""
        for tensor in _tensors_in(value):
            address = _address(tensor)
            if not address or address in self._own_storages:
                continue
            region = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if region not in self._overwritten:
                self._overwritten[region] = tensor.data, tensor.detach().clone()

    def _with_fixed_statistics(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Make a batch norm use the statistics of the first batch that it saw, for every batch.

        Its running statistics would not do: those of a new model let the values blow up.
        """
        batch = arguments["input"]
        state = [_address(arguments[name]) for name in ("running_mean", "weight")]
        layer = next((each for each in state if each and each not in self._own_storages), 0)
        key = layer, batch.shape[1]
        # Instance norm comes here too, as one row with the channels of all.
        if key not in self._statistics and len(batch) > 1:
            dims = [dim for dim in range(batch.dim()) if dim != 1]
            variance, mean = torch.var_mean(_widened(batch), dims, correction=0)
            # Over a few rows a channel may hardly vary, which would magnify its rounding.
            self._statistics[key] = mean, variance + variance.mean()
        if key not in self._statistics:
            self._keep([arguments["running_mean"], arguments["running_var"]])
            return arguments
        dtype = batch.dtype if arguments["weight"] is None else arguments["weight"].dtype
        mean, variance = (each.to(dtype) for each in self._statistics[key])
        return {**arguments, "running_mean": mean, "running_var": variance, "training": False}

    def _note_precision(self, name: str, results: list[Tensor]) -> None:
        for tensor in results:
            if tensor.dtype in _SIXTEEN_BIT:
                self.precision = "16-bit"
            elif not tensor.is_cpu and self.precision == "full":
                is_product = name.endswith("mm") and _products_may_use_tf32()
                if is_product or name in ("convolution", "cudnn_rnn"):
                    self.precision = "tf32"

    def _widen(self, arguments: dict[str, Any], written: list[str]) -> dict[str, Any]:
        targets = _tensors_in([arguments.get(name) for name in written])
        if not self._widens or any(tensor.dtype in _SIXTEEN_BIT for tensor in targets):
            return arguments
        return {name: _widened(value) for name, value in arguments.items()}

    def dispatch(self, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        schema = _torch_private.schema_of(operator)
        if schema is None:
            return operator(*args, **kwargs)
        namespace, _, name = schema.name.partition("::")
        name = name.strip("_") if namespace == "aten" else schema.name
        formals = schema.arguments
        arguments = {formal.name: value for formal, value in zip(formals, args, strict=False)}
        arguments.update(kwargs)
        written = [each.name for each in formals if each.alias_info and each.alias_info.is_write]
        returns_operands = any(result.alias_info for result in schema.returns)
        if returns_operands and not written:
            return operator(*args, **kwargs)

        bounds.check(name, arguments)
        if name in _BATCH_NORMS and "running_mean" in arguments and arguments["training"]:
            arguments = self._with_fixed_statistics(arguments)
        arguments = self._widen(arguments, written)
        self._keep([arguments.get(each) for each in written])
        if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
            self._draws += 1
            if self._draws > MAX_DRAWS:
                raise RuntimeError(f"the model draws random numbers more than {MAX_DRAWS:,} times")
            result = constants.run_without_chance(operator, name, arguments)
        else:
            result = operator(**arguments)

        results = list(_tensors_in(result))
        self._note_precision(name, results)
        if not returns_operands:
            # A few operators return an operand's memory without saying so.
            operands = set(map(_address, _tensors_in(list(arguments.values()))))
            self._own_storages |= set(map(_address, results)) - operands
        return result
