"""Cuts and joins the Python objects that a TensorDict holds for the elements of its batch."""

from collections.abc import Sequence

import numpy

from pydevsync import _tree
from pydevsync._collectives.operands import Operands, even_sizes, without
from pydevsync._tree.parts import NonTensorArray

Leaves = Sequence[tuple[int, object]]  # those of one tree that are no tensors, with their positions


def _batch_dim(dim: int | None, array: NonTensorArray) -> int | None:
    """Return ``dim`` if it is a dimension of the batch. A negative one counts in the tensors."""
    return dim if dim is not None and 0 <= dim < array.ndim else None


def _check_fit(subject: str, arrays: Sequence[NonTensorArray], join: int | None) -> None:
    first = arrays[0]
    for array in arrays[1:]:
        if join is None and not _tree.equal(first, array):
            raise ValueError(
                f"{subject} differs between the trees. Only tensors are combined; other data of a "
                "TensorDict must be the same in every tree, or be joined along a batch dimension."
            )
        if join is not None and without(array.shape, join) != without(first.shape, join):
            raise ValueError(
                f"{subject} has the batch sizes {first.shape} and {array.shape}, which cannot be "
                f"joined along dimension {join}."
            )


def _piece(
    subject: str, array: NonTensorArray, dim: int, sizes: Sequence[int], index: int
) -> object:
    if sum(sizes) != array.shape[dim]:
        raise ValueError(
            f"{subject} has {array.shape[dim]} elements along dimension {dim}, but sizes "
            f"{list(sizes)} add up to {sum(sizes)}."
        )
    start = sum(sizes[:index])
    return array[(slice(None),) * dim + (slice(start, start + sizes[index]),)]


def received_by(
    receiver: int,
    operands: Operands,
    sent: Sequence[Leaves],
    *,
    receivers: int,
    cut: int | None,
    join: int | None,
    sizes: Sequence[int] | None,
) -> Leaves:
    """Return the arrays of objects that one receiver gets from the senders' leaves.

    Whether it raises does not depend on the receiver, so all ranks of a group raise together.
    """
    received: list[tuple[int, object]] = []
    for leaves in zip(*sent, strict=True):
        position, first = leaves[0]
        if not isinstance(first, NonTensorArray):
            continue
        subject = f"{operands.caller}: {operands.path(0, position)}"
        arrays = [array for _, array in leaves if isinstance(array, NonTensorArray)]
        cut_dim = _batch_dim(cut, first)
        join_dim = _batch_dim(join, first)
        _check_fit(subject, arrays, join_dim)
        pieces: list[object] = list(arrays)
        if cut_dim is not None:
            for index, array in enumerate(arrays):
                lengths = sizes or even_sizes(array.shape[cut_dim], receivers)
                pieces[index] = _piece(subject, array, cut_dim, lengths, receiver)
        if join_dim is None:
            received.append((position, pieces[0]))
        else:
            received.append((position, numpy.concatenate(pieces, join_dim)))  # type: ignore[arg-type]
    return received
