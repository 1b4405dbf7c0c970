"""Splits and concatenates the Python objects that a TensorDict holds for its batch's elements.

They are leaves of the type ``NonTensorArray``, an array with the batch's shape. Any other leaf
that is no tensor is the same in all trees, and is passed on.
"""

from collections.abc import Sequence

import numpy

from pydevsync import _tree
from pydevsync._collectives.operands import NonTensorLeaves, Operands, even_sizes, without_dim
from pydevsync._tree.parts import NonTensorArray


def _batch_dim(dim: int | None, array: NonTensorArray) -> int | None:
    """Return ``dim`` if it is a dimension of the batch. A negative one counts in the tensors."""
    if dim is not None and 0 <= dim < array.ndim:
        return dim
    return None


def _check_compatible(subject: str, arrays: Sequence[NonTensorArray], cat_dim: int | None) -> None:
    """Raise unless the arrays can be concatenated along ``cat_dim``, or without one are equal."""
    first = arrays[0]
    for array in arrays[1:]:
        if cat_dim is None:
            if not _tree.equal(first, array):
                raise ValueError(
                    f"{subject} differs between the trees. Only tensors are combined; other data "
                    "of a TensorDict must be the same in every tree, or be joined along a batch "
                    "dimension."
                )
        elif without_dim(array.shape, cat_dim) != without_dim(first.shape, cat_dim):
            raise ValueError(
                f"{subject} has the batch sizes {first.shape} and {array.shape}, which cannot be "
                f"joined along dimension {cat_dim}."
            )


def _take_piece(
    subject: str, array: NonTensorArray, dim: int, sizes: Sequence[int], index: int
) -> object:
    """Return piece ``index`` of an array that is split into ``sizes`` along ``dim``."""
    if sum(sizes) != array.shape[dim]:
        raise ValueError(
            f"{subject} has {array.shape[dim]} elements along dimension {dim}, but sizes "
            f"{list(sizes)} add up to {sum(sizes)}."
        )
    start = sum(sizes[:index])
    earlier_dims = (slice(None),) * dim
    return array[(*earlier_dims, slice(start, start + sizes[index]))]


def received_by(
    receiver: int,
    operands: Operands,
    sent: Sequence[NonTensorLeaves],
    *,
    receiver_count: int,
    split_dim: int | None,
    cat_dim: int | None,
    sizes: Sequence[int] | None,
) -> NonTensorLeaves:
    """Return the arrays of objects that one receiver gets, given the leaves of each sender.

    Whether it raises does not depend on the receiver, so all ranks of a group raise together.
    """
    received: list[tuple[int, object]] = []
    for leaf_of_each_sender in zip(*sent, strict=True):
        position, first = leaf_of_each_sender[0]
        if not isinstance(first, NonTensorArray):
            continue
        subject = f"{operands.caller}: {operands.path(0, position)}"
        arrays = [array for _, array in leaf_of_each_sender if isinstance(array, NonTensorArray)]
        batch_split_dim = _batch_dim(split_dim, first)
        batch_cat_dim = _batch_dim(cat_dim, first)
        _check_compatible(subject, arrays, batch_cat_dim)

        pieces: list[object] = list(arrays)
        if batch_split_dim is not None:
            for sender, array in enumerate(arrays):
                lengths = sizes or even_sizes(array.shape[batch_split_dim], receiver_count)
                pieces[sender] = _take_piece(subject, array, batch_split_dim, lengths, receiver)
        if batch_cat_dim is None:
            received.append((position, pieces[0]))
        else:
            joined: object = numpy.concatenate(pieces, batch_cat_dim)  # type: ignore[arg-type]
            received.append((position, joined))
    return received
