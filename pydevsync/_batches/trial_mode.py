"""The handler of the dispatch mode under which a trial runs the model.

It takes away what would make chunks differ although the split is right: random numbers, a batch's
statistics, and 16-bit rounding. It also keeps what each write replaces, so that it can be undone.

An operator's ``arguments`` are a dict by their names in its schema.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pydevsync import _torch_private
from pydevsync._batches import bounds, randomness

# A loop that draws until it gets another number would never end on constants.
MAX_DRAWS = 20_000

_16_BIT_DTYPES = (torch.float16, torch.bfloat16)
_BATCH_NORMS = (
    "native_batch_norm",
    "native_batch_norm_legit",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)

Precision = Literal["full", "tf32", "16-bit"]
# The mean and variance of each batch norm layer, by the address of its state and its channels.
BatchNormStatistics = dict[tuple[int, int], tuple[Tensor, Tensor]]


class _Backup(NamedTuple):
    """A tensor that a run has written to, and a copy of its values from before."""

    tensor: Tensor
    old_values: Tensor


class TrialDispatcher:
    """Runs the operators of one pass through the model.

    Args:
        upcast: Whether to compute in float32 where the model would use 16 bits.
        statistics: Those that all runs of the trial share. A layer that is new is added.

    Attributes:
        precision: The coarsest arithmetic that the run has used.
    """

    def __init__(self, *, upcast: bool, statistics: BatchNormStatistics) -> None:
        self.precision: Precision = "full"
        self._upcast = upcast
        self._statistics = statistics
        # The addresses of the storages that this run has allocated, which need no backup.
        self._new_storages: set[int] = set()
        # By the region of memory that the tensor covers.
        self._backups: dict[object, _Backup] = {}
        self._draw_count = 0

    def written_tensors(self) -> dict[object, Tensor]:
        """Return the older tensors that the run has written to, by their regions of memory."""
        return {region: backup.tensor for region, backup in self._backups.items()}

    def undo_writes(self) -> None:
        # Regions may overlap, and then the first backup has the oldest values.
        for backup in reversed(self._backups.values()):
            backup.tensor.copy_(backup.old_values)
        self._backups.clear()

    def dispatch(
        self, operator: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """Run one operator, and return its result."""
        schema = _torch_private.schema_of(operator)
        if schema is None:
            return operator(*args, **kwargs)
        written_names = [
            parameter.name
            for parameter in schema.arguments
            if parameter.alias_info and parameter.alias_info.is_write
        ]
        returns_alias = any(result.alias_info for result in schema.returns)
        is_view = returns_alias and not written_names
        if is_view:
            return operator(*args, **kwargs)

        namespace, _, short_name = schema.name.partition("::")
        name = short_name.strip("_") if namespace == "aten" else schema.name
        parameter_names = [parameter.name for parameter in schema.arguments]
        arguments: dict[str, Any] = dict(zip(parameter_names, args, strict=False))
        arguments.update(kwargs)

        bounds.check_operands(name, arguments)
        if name in _BATCH_NORMS and "running_mean" in arguments and arguments["training"]:
            arguments = self._with_fixed_statistics(arguments)
        written = list(_tensors_in([arguments.get(key) for key in written_names]))
        # A write to a float32 copy would be lost.
        if self._upcast and not any(tensor.dtype in _16_BIT_DTYPES for tensor in written):
            arguments = {key: _as_float32(value) for key, value in arguments.items()}
        self._back_up(written)
        result = self._run(operator, name, arguments)

        result_tensors = list(_tensors_in(result))
        self._note_precision(name, result_tensors)
        if not returns_alias:
            # A few operators return an operand's memory without saying so.
            operand_storages = set(map(_storage_address, _tensors_in(list(arguments.values()))))
            self._new_storages |= set(map(_storage_address, result_tensors)) - operand_storages
        return result

    def _run(
        self, operator: Callable[..., object], name: str, arguments: Mapping[str, object]
    ) -> object:
        if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
            return operator(**arguments)
        self._draw_count += 1
        if self._draw_count > MAX_DRAWS:
            raise RuntimeError(f"the model draws random numbers more than {MAX_DRAWS:,} times")
        return randomness.run_without_randomness(operator, name, arguments)

    def _back_up(self, tensors: Sequence[Tensor | None]) -> None:
        """Keep the values of tensors that are about to be written, unless this run made them."""
        for tensor in _tensors_in(tensors):
            if not self._is_older_storage(_storage_address(tensor)):
                continue
            region = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if region not in self._backups:
                self._backups[region] = _Backup(tensor.data, tensor.detach().clone())

    def _is_older_storage(self, address: int) -> bool:
        """Return whether there is a storage at an address, and this run has not allocated it."""
        return address != 0 and address not in self._new_storages

    def _with_fixed_statistics(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Make a batch norm use the statistics of the first batch that it saw, for every batch.

        Its running statistics would not do: those of a new model let the values blow up.
        """
        batch = arguments["input"]
        weight = arguments["weight"]
        # A layer is known by its state. All layers without any share the address 0.
        state_addresses = map(_storage_address, (arguments["running_mean"], weight))
        layer_address = next(filter(self._is_older_storage, state_addresses), 0)
        key = layer_address, batch.shape[1]
        # Instance norm comes here too, as one row with the channels of all.
        if key not in self._statistics and len(batch) > 1:
            dims = [dim for dim in range(batch.dim()) if dim != 1]
            upcast_batch = batch.float() if batch.dtype in _16_BIT_DTYPES else batch
            variance, mean = torch.var_mean(upcast_batch, dims, correction=0)
            # Over a few rows a channel may hardly vary, which would magnify its rounding.
            self._statistics[key] = mean, variance + variance.mean()
        if key not in self._statistics:
            # The schema does not say that these are written.
            self._back_up([arguments["running_mean"], arguments["running_var"]])
            return arguments
        mean, variance = self._statistics[key]
        dtype = batch.dtype if weight is None else weight.dtype
        return {
            **arguments,
            "running_mean": mean.to(dtype),
            "running_var": variance.to(dtype),
            "training": False,
        }

    def _note_precision(self, name: str, results: Sequence[Tensor]) -> None:
        for tensor in results:
            if tensor.dtype in _16_BIT_DTYPES:
                self.precision = "16-bit"
            elif self.precision == "full" and not tensor.is_cpu and _may_use_tf32(name):
                self.precision = "tf32"


def _may_use_tf32(operator_name: str) -> bool:
    """Return whether a GPU may run this operator on float32 values in TF32."""
    if operator_name.endswith("mm"):
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return operator_name in ("convolution", "cudnn_rnn")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)


def _as_float32(argument: object) -> object:
    """Return an operator's argument with float32 in place of each 16-bit tensor or dtype."""
    if isinstance(argument, Tensor):
        return argument.float() if argument.dtype in _16_BIT_DTYPES else argument
    if isinstance(argument, (list, tuple)):
        return [_as_float32(item) for item in argument]
    if isinstance(argument, torch.dtype) and argument in _16_BIT_DTYPES:
        return torch.float32
    return argument


def _storage_address(tensor: Tensor | None) -> int:
    """Return the address of a tensor's storage, or 0 if it has none of its own."""
    if tensor is None or _torch_private.has_own_dispatch(tensor):
        return 0
    return tensor.untyped_storage().data_ptr() if _torch_private.has_storage(tensor) else 0
