"""The trees of one call as lists of tensors, and the checks that they fit together."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _tree
from pydevsync._backends import memory
from pydevsync._backends.interface import OPS, Tensors
from pydevsync._collectives.plan import Devices
from pydevsync._devices import DeviceLike, lacked_dtypes, resolve_device
from pydevsync._errors import DeviceMismatch, describe, dtype_name
from pydevsync._transport.copies import is_uniform, pick
from pydevsync._tree import opaque, tensordicts
from pydevsync._tree.parts import LEAF_TYPES, NonTensorArray, tensors_held_by

_META = torch.device("meta")


def resolve_devices(devices: Sequence[DeviceLike], caller: str) -> list[torch.device]:
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise TypeError(f"{caller}: devices is {devices!r}, but must be a list of devices.")
    if not devices:
        raise ValueError(f"{caller}: devices is empty, but must name at least one device.")
    return [resolve_device(device, caller, f"devices[{i}]") for i, device in enumerate(devices)]


def even_sizes(length: int, parts: int) -> list[int]:
    """They differ by at most one, longest first."""
    return [length // parts + (part < length % parts) for part in range(parts)]


def check_sizes(sizes: Sequence[int], parts: int, caller: str) -> None:
    fits = isinstance(sizes, Sequence) and len(sizes) == parts
    if not (fits and all(isinstance(size, Integral) and int(size) >= 0 for size in sizes)):
        raise ValueError(
            f"{caller}: sizes is {sizes!r}, but must be {parts} integers, one for each device and "
            "none below 0."
        )


def without(shape: Sequence[int], dim: int) -> list[int]:
    return [size for index, size in enumerate(shape) if index != dim % len(shape)]


def are_copies(tensor: Tensor, other: Tensor) -> bool:
    """Return whether two readings of one item of a container have memory of their own."""
    if tensor is other or not tensor.numel() or not memory.are_materialized([tensor, other]):
        return False
    return not memory.share_storage([tensor, other])


class Operands:
    """``rows[i]`` are the tensors of tree i, and ``devices[i]`` is where they are.

    Args:
        single: The caller has one tree, and not one for each device.
        batched: The trees will be cut or joined.
    """

    def __init__(
        self, caller: str, trees: Sequence[Any], *, single: bool = False, batched: bool = False
    ) -> None:
        self.caller = caller
        self._trees = trees
        self._single = single
        self._batched = batched
        if single:
            self._leaves, self.shape = _tree.flatten(trees[0], caller, "tree", batched=batched)
            rows = [self._leaves]
        else:
            if not isinstance(trees, (list, tuple)):
                raise TypeError(
                    f"{caller}: trees is {describe(trees)}, but must be a list with one tree for "
                    "each device."
                )
            if not trees:
                raise ValueError(f"{caller}: trees is empty, but must hold at least one tree.")
            rows, self.shape = _tree.flatten_alike(trees, caller, "trees", batched=batched)
            self._leaves = rows[0]
        self._all_leaves = rows
        self._positions: Sequence[int] = range(len(self._leaves))
        rows = rows if torch.compiler.is_compiling() else list(map(memory.TensorList, rows))
        if not all(map(memory.are_base_tensors, rows)):
            self._positions = [i for i, leaf in enumerate(rows[0]) if isinstance(leaf, Tensor)]
            self._check_other_leaves(rows)
        self.rows: list[Tensors] = [pick(row, self._positions) for row in rows]
        self.devices = list(map(memory.devices, self.rows))
        for index, devices in enumerate(self.devices):
            if _META in (devices[:1] if is_uniform(devices) else devices):
                raise DeviceMismatch(
                    f"{caller}: {self.name(index, devices.index(_META))} is on the meta device, so "
                    "it has no values to send. Load or create it on a real device."
                )

    def path(self, tree: int, position: int) -> str:
        return ("tree" if self._single else f"trees[{tree}]") + _tree.path_of(self.shape, position)

    def name(self, tree: int, leaf: int) -> str:
        return self.path(tree, self._positions[leaf])

    def about(self, tree: int, leaf: int) -> str:
        return f"{self.name(tree, leaf)} is {describe(self.rows[tree][leaf])}"

    def tensors_like(self, tree: Any, name: str) -> list[Tensor]:
        """Return the tensors of a further argument, which must be where the trees have theirs."""
        leaves = _tree.flatten_like(self.shape, tree, self.caller, name, "trees[0]")
        tensors = list(pick(leaves, self._positions))
        if not memory.are_base_tensors(tensors):
            for leaf, tensor in enumerate(tensors):
                if not isinstance(tensor, Tensor):
                    raise TypeError(
                        f"{self.caller}: {name}{self.subscripts(leaf)} is {describe(tensor)}, but "
                        "must be a tensor."
                    )
        return tensors

    def subscripts(self, leaf: int) -> str:
        return _tree.path_of(self.shape, self._positions[leaf])

    def _check_other_leaves(self, rows: list[list[Any]]) -> None:
        for tree in range(1, len(rows)):
            for position, (a, b) in enumerate(zip(rows[0], rows[tree], strict=True)):
                if isinstance(a, Tensor) and isinstance(b, Tensor):
                    continue
                if self._batched and type(a) is type(b) is NonTensorArray:
                    continue
                if not _tree.equal(a, b):
                    shown = [describe(v) if isinstance(v, Tensor) else f"{v!r:.60}" for v in (a, b)]
                    raise ValueError(
                        f"{self.caller}: {self.path(tree, position)} is {shown[1]}, but "
                        f"{self.path(0, position)} is {shown[0]}. Only tensors are combined; "
                        "any other leaf must be the same in every tree."
                    )

    def check_alike(self, join: int | None = None) -> None:
        """One dtype and shape for each leaf, apart from its length along ``join``."""
        for tree, row in enumerate(self.rows[1:], 1):
            if memory.are_alike(row, self.rows[0]):
                continue
            dtypes = memory.dtypes(self.rows[0])
            shapes = memory.shapes(self.rows[0])
            for leaf, (tensor, dtype, shape) in enumerate(zip(row, dtypes, shapes, strict=True)):
                fits = tensor.shape == shape
                if join is not None and tensor.dim() == len(shape):
                    fits = without(tensor.shape, join) == without(shape, join)
                if not fits or tensor.dtype != dtype:
                    free = "" if join is None else f", apart from dimension {join}"
                    raise ValueError(
                        f"{self.caller}: {self.about(tree, leaf)}, but {self.about(0, leaf)}. All "
                        f"must have one dtype and one shape{free}."
                    )

    def check_dim(self, name: str, dim: int) -> None:
        if type(dim) is not int:
            raise TypeError(f"{self.caller}: {name} is {dim!r}, but must be an integer.")
        for node in _tree.nodes_of(self.shape):
            if type(node.value) is PackedSequence:
                raise TypeError(
                    f"{self.caller}: a PackedSequence cannot be cut or joined, since its rows are "
                    "interleaved. Pad it first, with pad_packed_sequence."
                )
            if node.keys and node.keys[0] is tensordicts.MEMBERS:
                raise TypeError(
                    f"{self.caller}: a lazy stack of TensorDicts cannot be cut or joined, since its "
                    "members differ in their keys, shapes or devices. Pad them first, or index "
                    "the stack and migrate each part."
                )
        for leaf, tensor in enumerate(self.rows[0]):
            if not -tensor.dim() <= dim < tensor.dim():
                fix = "" if tensor.dim() else " Give it one with unsqueeze(0)."
                raise ValueError(
                    f"{self.caller}: {name} is {dim}, but {self.about(0, leaf)} and has no such "
                    f"dimension.{fix}"
                )

    def may_hand_out_copies(self) -> bool:
        return any(node.kind.may_copy for node in _tree.nodes_of(self.shape))

    def check_stored(self) -> None:
        """Refuse a container that hands out copies of its tensors, since a write would be lost."""
        if not self.may_hand_out_copies():
            return
        again = Operands(self.caller, self._trees, single=self._single)
        for tree, (row, other_row) in enumerate(zip(self.rows, again.rows, strict=True)):
            for leaf, (tensor, other) in enumerate(zip(row, other_row, strict=True)):
                if are_copies(tensor, other):
                    raise ValueError(
                        f"{self.caller}: {self.name(tree, leaf)} is a copy that its container makes "
                        "at each reading, so a write to it would be lost. Use all_reduce."
                    )

    def warn_of_hidden_tensors(self) -> None:
        """Warn, once for each class, of a leaf whose tensors the collective passes over."""
        if torch.compiler.is_compiling():
            return
        for position, leaf in self.others():
            if type(leaf) in LEAF_TYPES or opaque.has_warned(self.caller, leaf):
                continue
            tensor = next(tensors_held_by(leaf), None)
            if tensor is not None:
                opaque.warn(
                    self.caller, self.path(0, position), leaf, tensor, "is passed on as it is"
                )

    def check_op(self, op: str) -> None:
        if not isinstance(op, str) or op not in OPS:
            raise ValueError(f"{self.caller}: op is {op!r}, but must be one of {', '.join(OPS)}.")
        if op == "sum":
            return
        for leaf, dtype in enumerate(memory.dtypes(self.rows[0])):
            if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
                problem = "cannot hold a mean. Convert it to a floating dtype, or use op='sum'"
            elif op in ("max", "min") and dtype.is_complex:
                problem = f"has no order, so op={op!r} has no meaning"
            else:
                continue
            raise TypeError(f"{self.caller}: {self.about(0, leaf)}, which {problem}.")

    def lengths(
        self, dim: int, parts: int, sizes: Sequence[int] | None = None
    ) -> list[list[Sequence[int]]]:
        """How to cut each tensor, as ``Plan.sizes``."""
        if sizes is None:
            return [[even_sizes(t.shape[dim], parts) for t in row] for row in self.rows]
        check_sizes(sizes, parts, self.caller)
        for leaf, tensor in enumerate(self.rows[0]):
            if tensor.shape[dim] != sum(sizes):
                raise ValueError(
                    f"{self.caller}: sizes {list(sizes)} add up to {sum(sizes)}, but "
                    f"{self.about(0, leaf)}, with {tensor.shape[dim]} along dimension {dim}."
                )
        return [[list(map(int, sizes))] * len(row) for row in self.rows]

    def to(self, devices: Sequence[torch.device], dtypes: Sequence[torch.dtype] = ()) -> Devices:
        """Every leaf on each device, as ``Plan.targets``."""
        for device in filter(lacked_dtypes, devices):
            for leaf, dtype in enumerate(dtypes or memory.dtypes(self.rows[0])):
                if dtype in lacked_dtypes(device):
                    raise TypeError(
                        f"{self.caller}: {self.about(0, leaf)}, but {device} has no "
                        f"{dtype_name(dtype)}. Cast it, as migrate(..., dtype=torch.float32) does."
                    )
        return [[device] * len(self.rows[0]) for device in devices]

    def to_one(self, device: DeviceLike | None) -> Devices:
        return (
            self.devices[:1] if device is None else self.to([resolve_device(device, self.caller)])
        )

    def others(self, tree: int = 0) -> list[tuple[int, Any]]:
        """Return the leaves of a tree that are not tensors, each with its position."""
        if len(self._positions) == len(self._leaves):
            return []
        leaves = self._all_leaves[tree]
        return [(i, leaf) for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)]

    def set_others(self, others: Sequence[tuple[int, Any]]) -> None:
        for position, leaf in others:
            self._leaves[position] = leaf

    def tree(self, tensors: Tensors, others: Sequence[tuple[int, Any]] = ()) -> Any:
        """Return the first tree with new tensors, and new leaves at the positions in ``others``."""
        if len(tensors) == len(self._leaves):
            return _tree.unflatten(self.shape, tensors)
        leaves = list(self._leaves)
        for position, tensor in zip(self._positions, tensors, strict=True):
            leaves[position] = tensor
        for position, leaf in others:
            leaves[position] = leaf
        return _tree.unflatten(self.shape, leaves)
