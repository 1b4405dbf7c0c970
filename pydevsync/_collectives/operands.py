"""Flattens the trees of one call into lists of tensors, and checks that they fit together."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pydevsync import _tree
from pydevsync._backends import memory
from pydevsync._backends.interface import OPS, Tensors
from pydevsync._collectives.plan import Devices, SplitSizes
from pydevsync._devices import DeviceLike, lacked_dtypes, resolve_device
from pydevsync._errors import DeviceMismatch, describe, dtype_name
from pydevsync._transport.copies import is_uniform, pick
from pydevsync._tree import opaque, tensordicts
from pydevsync._tree.parts import LEAF_TYPES, NonTensorArray, tensors_held_by

# The leaves of one tree that are no tensors, as pairs of a position and a leaf.
NonTensorLeaves = Sequence[tuple[int, object]]

_META = torch.device("meta")


def resolve_devices(devices: Sequence[DeviceLike], caller: str) -> list[torch.device]:
    """Check the argument ``devices``, and resolve each of its items."""
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        raise TypeError(f"{caller}: devices is {devices!r}, but must be a list of devices.")
    if not devices:
        raise ValueError(f"{caller}: devices is empty, but must name at least one device.")
    return [resolve_device(device, caller, f"devices[{i}]") for i, device in enumerate(devices)]


def even_sizes(length: int, parts: int) -> list[int]:
    """Split a length into parts that differ by at most one, longest first."""
    shorter = length // parts
    longer_count = length % parts
    return [shorter + 1 if part < longer_count else shorter for part in range(parts)]


def check_sizes(sizes: Sequence[int], parts: int, caller: str) -> None:
    """Raise unless the argument ``sizes`` has a valid length for each part."""
    has_one_each = isinstance(sizes, Sequence) and len(sizes) == parts
    if not (has_one_each and all(isinstance(size, Integral) and int(size) >= 0 for size in sizes)):
        raise ValueError(
            f"{caller}: sizes is {sizes!r}, but must be {parts} integers, one for each device and "
            "none below 0."
        )


def without_dim(shape: Sequence[int], dim: int) -> list[int]:
    """Return a shape without one of its dimensions."""
    return [size for index, size in enumerate(shape) if index != dim % len(shape)]


def are_copies(tensor: Tensor, other: Tensor) -> bool:
    """Return whether two readings of one item of a container have memory of their own."""
    if tensor is other or not tensor.numel() or not memory.are_materialized([tensor, other]):
        return False
    return not memory.share_storage([tensor, other])


def _check_list_of_trees(trees: object, caller: str) -> None:
    if not isinstance(trees, (list, tuple)):
        raise TypeError(
            f"{caller}: trees is {describe(trees)}, but must be a list with one tree for each "
            "device."
        )
    if not trees:
        raise ValueError(f"{caller}: trees is empty, but must hold at least one tree.")


def _describe_leaf(leaf: object) -> str:
    return describe(leaf) if isinstance(leaf, Tensor) else f"{leaf!r:.60}"


class Operands:
    """The trees of one call, which all have one structure.

    Among the methods' arguments, ``tree`` is the index of a tree. A ``position`` counts all of its
    leaves, and ``leaf`` counts only its tensors, as a plan does.

    Args:
        caller: The public function that errors name.
        single: The caller has one tree, and not one for each device.
        batched: The trees will be split or concatenated.

    Attributes:
        spec: The structure of the trees.
        rows: The tensors of each tree.
        devices: The devices of those tensors.
    """

    def __init__(
        self, caller: str, trees: Sequence[object], *, single: bool = False, batched: bool = False
    ) -> None:
        self.caller = caller
        self._trees = trees
        self._single = single
        self._batched = batched
        if single:
            leaves, self.spec = _tree.flatten(trees[0], caller, "tree", batched=batched)
            leaves_by_tree = [leaves]
        else:
            _check_list_of_trees(trees, caller)
            leaves_by_tree, self.spec = _tree.flatten_alike(trees, caller, "trees", batched=batched)
        self._leaves_by_tree = leaves_by_tree
        self._leaf_count = len(leaves_by_tree[0])

        if not torch.compiler.is_compiling():
            # If all leaves are tensors, pick returns these lists, which keep their metadata.
            leaves_by_tree = list(map(memory.TensorList, leaves_by_tree))
        self._tensor_positions: Sequence[int] = range(self._leaf_count)
        if not all(map(memory.are_base_tensors, leaves_by_tree)):
            self._tensor_positions = [
                position
                for position, leaf in enumerate(leaves_by_tree[0])
                if isinstance(leaf, Tensor)
            ]
            self._check_non_tensors_are_equal()
        self.rows: list[Tensors] = [
            pick(leaves, self._tensor_positions) for leaves in leaves_by_tree
        ]
        self.devices = list(map(memory.devices, self.rows))

        for tree, devices in enumerate(self.devices):
            # One device is searched much faster than a long list of them.
            searched = devices[:1] if is_uniform(devices) else devices
            if _META in searched:
                raise DeviceMismatch(
                    f"{caller}: {self.tensor_path(tree, devices.index(_META))} is on the meta "
                    "device, so it has no values to send. Load or create it on a real device."
                )

    # The words of error messages.

    def path(self, tree: int, position: int) -> str:
        """Return the path of any leaf, such as ``trees[1]['x']``."""
        argument = "tree" if self._single else f"trees[{tree}]"
        return argument + _tree.path_of(self.spec, position)

    def tensor_path(self, tree: int, leaf: int) -> str:
        """Return the path of a tensor."""
        return self.path(tree, self._tensor_positions[leaf])

    def subscripts(self, leaf: int) -> str:
        """Return the path of a tensor within its tree, such as ``['x']``."""
        return _tree.path_of(self.spec, self._tensor_positions[leaf])

    def describe_tensor(self, tree: int, leaf: int) -> str:
        """Return a clause that gives a tensor's path, dtype, shape and device."""
        return f"{self.tensor_path(tree, leaf)} is {describe(self.rows[tree][leaf])}"

    # Checks.

    def _check_non_tensors_are_equal(self) -> None:
        first_leaves = self._leaves_by_tree[0]
        for tree in range(1, len(self._leaves_by_tree)):
            leaves = self._leaves_by_tree[tree]
            for position, (first, other) in enumerate(zip(first_leaves, leaves, strict=True)):
                if isinstance(first, Tensor) and isinstance(other, Tensor):
                    continue
                if self._batched and type(first) is type(other) is NonTensorArray:
                    continue  # non_tensors.py splits or concatenates these
                if not _tree.equal(first, other):
                    raise ValueError(
                        f"{self.caller}: {self.path(tree, position)} is {_describe_leaf(other)}, "
                        f"but {self.path(0, position)} is {_describe_leaf(first)}. Only tensors "
                        "are combined; any other leaf must be the same in every tree."
                    )

    def check_alike(self, cat_dim: int | None = None) -> None:
        """Raise unless each leaf has one dtype and shape in all trees, apart from ``cat_dim``."""
        for tree in range(1, len(self.rows)):
            tensors = self.rows[tree]
            if memory.are_alike(tensors, self.rows[0]):
                continue
            dtypes = memory.dtypes(self.rows[0])
            shapes = memory.shapes(self.rows[0])
            for leaf, tensor in enumerate(tensors):
                shape = shapes[leaf]
                if cat_dim is not None and tensor.dim() == len(shape):
                    shapes_match = without_dim(tensor.shape, cat_dim) == without_dim(shape, cat_dim)
                else:
                    shapes_match = tensor.shape == shape
                if not shapes_match or tensor.dtype != dtypes[leaf]:
                    exception = "" if cat_dim is None else f", apart from dimension {cat_dim}"
                    raise ValueError(
                        f"{self.caller}: {self.describe_tensor(tree, leaf)}, but "
                        f"{self.describe_tensor(0, leaf)}. All must have one dtype and one "
                        f"shape{exception}."
                    )

    def check_dim(self, name: str, dim: int) -> None:
        """Raise unless the trees can be split or concatenated along the argument ``name``."""
        if type(dim) is not int:
            raise TypeError(f"{self.caller}: {name} is {dim!r}, but must be an integer.")
        for node in _tree.nodes_of(self.spec):
            if type(node.value) is PackedSequence:
                raise TypeError(
                    f"{self.caller}: a PackedSequence cannot be cut or joined, since its rows are "
                    "interleaved. Pad it first, with pad_packed_sequence."
                )
            if node.keys and node.keys[0] is tensordicts.MEMBERS:
                raise TypeError(
                    f"{self.caller}: a lazy stack of TensorDicts cannot be cut or joined, since "
                    "its members differ in their keys, shapes or devices. Pad them first, or index "
                    "the stack and migrate each part."
                )
        for leaf, tensor in enumerate(self.rows[0]):
            if not -tensor.dim() <= dim < tensor.dim():
                fix = " Give it one with unsqueeze(0)." if tensor.dim() == 0 else ""
                raise ValueError(
                    f"{self.caller}: {name} is {dim}, but {self.describe_tensor(0, leaf)} and has "
                    f"no such dimension.{fix}"
                )

    def check_sizes_add_up(self, dim: int, sizes: Sequence[int]) -> None:
        """Raise unless every tensor of the first tree can be split into ``sizes`` along ``dim``."""
        for leaf, tensor in enumerate(self.rows[0]):
            if tensor.shape[dim] != sum(sizes):
                raise ValueError(
                    f"{self.caller}: sizes {list(sizes)} add up to {sum(sizes)}, but "
                    f"{self.describe_tensor(0, leaf)}, with {tensor.shape[dim]} along dimension "
                    f"{dim}."
                )

    def check_op(self, op: str) -> None:
        """Raise unless ``op`` names a reduction that every dtype of the trees has."""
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
            raise TypeError(f"{self.caller}: {self.describe_tensor(0, leaf)}, which {problem}.")

    def may_hand_out_copies(self) -> bool:
        """Return whether a container of the trees may copy its tensors each time they are read."""
        return any(node.kind.may_copy for node in _tree.nodes_of(self.spec))

    def check_no_copies(self) -> None:
        """Refuse a container that hands out copies of its tensors, since a write would be lost."""
        if not self.may_hand_out_copies():
            return
        reread = Operands(self.caller, self._trees, single=self._single)
        for tree, (tensors, reread_tensors) in enumerate(zip(self.rows, reread.rows, strict=True)):
            for leaf, (tensor, other) in enumerate(zip(tensors, reread_tensors, strict=True)):
                if are_copies(tensor, other):
                    raise ValueError(
                        f"{self.caller}: {self.tensor_path(tree, leaf)} is a copy that its "
                        "container makes at each reading, so a write to it would be lost. Use "
                        "all_reduce."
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

    # The fields of a plan.

    def split_sizes(self, dim: int, parts: int, sizes: Sequence[int] | None = None) -> SplitSizes:
        """Return ``Plan.split_sizes`` for the user's ``sizes``, or else for even parts."""
        if sizes is None:
            return [
                [even_sizes(tensor.shape[dim], parts) for tensor in tensors]
                for tensors in self.rows
            ]
        check_sizes(sizes, parts, self.caller)
        self.check_sizes_add_up(dim, sizes)
        return [[list(map(int, sizes))] * len(tensors) for tensors in self.rows]

    def to(self, devices: Sequence[torch.device], dtypes: Sequence[torch.dtype] = ()) -> Devices:
        """Return ``Plan.targets`` for one output on each device, or raise if it lacks a dtype.

        Args:
            dtypes: Those of the outputs, if they are not the trees' own.
        """
        for device in devices:
            unsupported = lacked_dtypes(device)
            if not unsupported:
                continue
            for leaf, dtype in enumerate(dtypes or memory.dtypes(self.rows[0])):
                if dtype in unsupported:
                    raise TypeError(
                        f"{self.caller}: {self.describe_tensor(0, leaf)}, but {device} has no "
                        f"{dtype_name(dtype)}. Cast it, as migrate(..., dtype=torch.float32) does."
                    )
        return [[device] * len(self.rows[0]) for device in devices]

    def single_target(self, device: DeviceLike | None) -> Devices:
        """Return ``Plan.targets`` for one output, on ``device`` or else beside the first tree."""
        if device is None:
            return self.devices[:1]
        return self.to([resolve_device(device, self.caller)])

    # Between leaves and trees.

    def others(self, tree: int = 0) -> NonTensorLeaves:
        """Return the leaves of a tree that are no tensors, each with its position."""
        if len(self._tensor_positions) == self._leaf_count:
            return []
        return [
            (position, leaf)
            for position, leaf in enumerate(self._leaves_by_tree[tree])
            if not isinstance(leaf, Tensor)
        ]

    def tensors_like(self, argument: object, name: str) -> list[Tensor]:
        """Return the tensors of a further tree, which must have one wherever the trees have."""
        leaves = _tree.flatten_like(self.spec, argument, self.caller, name, "trees[0]")
        tensors = list(pick(leaves, self._tensor_positions))
        if not memory.are_base_tensors(tensors):
            for leaf, tensor in enumerate(tensors):
                if not isinstance(tensor, Tensor):
                    raise TypeError(
                        f"{self.caller}: {name}{self.subscripts(leaf)} is {describe(tensor)}, but "
                        "must be a tensor."
                    )
        return tensors

    def tree(self, tensors: Tensors, non_tensors: NonTensorLeaves = ()) -> Any:
        """Return a tree like the first, with new tensors and with any new leaves of other types."""
        if len(tensors) == self._leaf_count:
            return _tree.unflatten(self.spec, tensors)
        leaves = list(self._leaves_by_tree[0])
        for position, tensor in zip(self._tensor_positions, tensors, strict=True):
            leaves[position] = tensor
        for position, leaf in non_tensors:
            leaves[position] = leaf
        return _tree.unflatten(self.spec, leaves)
