"""A batch of four rows in each form of TensorDict, and what the ranks of a test do with them."""

import torch
import torch.distributed as dist
from tensordict import (
    NonTensorStack,
    TensorDict,
    TypedTensorDict,
    is_tensor_collection,
    lazy_stack,
    tensorclass,
)

from pydevsync import distributed


@tensorclass
class Sample:
    x: torch.Tensor
    inner: TensorDict
    note: str
    absent: torch.Tensor = None


class Typed(TypedTensorDict):
    x: torch.Tensor


class Derived(TensorDict):
    pass


def values():
    return torch.arange(12.0).view(4, 3)


def dense(**options):
    """Return an ordinary TensorDict. The options are further entries, or its settings."""
    return TensorDict(x=values(), batch_size=[4], **options)


def nested():
    inner = TensorDict(y=values(), note="deep", batch_size=[4, 3], names=["row", None])
    return dense(inner=inner, empty=TensorDict(batch_size=[4]), names=["row"], device="cpu").lock_()


def sample():
    return Sample(x=values(), inner=dense(), note="a", batch_size=[4])


def words():
    return NonTensorStack("a", ["b"], {"c": 1}, None)


FORMS = {
    "named": lambda: dense(names=["row"]),
    "nested and locked": nested,
    "one note": lambda: TensorDict(note="a", x=values(), batch_size=[4]),
    "an object a row": lambda: dense(words=words()),
    "no tensor": lambda: TensorDict(words=words(), batch_size=[4]),
    "lazy": lambda: lazy_stack([row.clone() for row in dense(words=words())]),
    "lazy columns": lambda: lazy_stack([dense(names=["row"]), dense(names=["row"])], 1).lock_(),
    "lazy inside": lambda: dense(inner=lazy_stack(list(dense()))),
    "view": lambda: torch.cat([dense(), dense()])._get_sub_tensordict(slice(2, 6)),
    "tensorclass": sample,
    "tensorclass inside": lambda: dense(sample=sample()),
    "lazy tensorclass": lambda: lazy_stack(list(sample())),
    "typed": lambda: Typed(x=values(), batch_size=[4]),
    "subclass": lambda: Derived(x=values(), batch_size=[4]),
}


def contents(entry):
    """Return plain lists and dicts, which show each row's value and each batch size."""
    if isinstance(entry, torch.Tensor):
        return entry.tolist()
    assert is_tensor_collection(entry)
    if type(entry).__name__ in ("NonTensorData", "NonTensorStack"):
        return entry.batch_size, entry.tolist()
    return entry.batch_size, {key: contents(child) for key, child in entry.items()}


def assert_same_batch(actual, expected):
    assert contents(actual) == contents(expected)


def between_ranks(*_):
    """Send every form through the collectives of two ranks, and check what this rank gets."""
    rank = dist.get_rank()
    for make in FORMS.values():
        batch = make()
        sent = batch if rank == 0 else None
        assert_same_batch(distributed.broadcast(sent), batch)
        piece = distributed.scatter(sent, sizes=[1, 3])
        assert_same_batch(piece, batch[:1] if rank == 0 else batch[1:])
        assert_same_batch(distributed.all_gather(piece), batch)
        assert_same_batch(distributed.all_reduce(batch, op="max"), batch)
        for result in (distributed.gather(piece), distributed.reduce(batch, op="max")):
            if rank == 0:
                assert_same_batch(result, batch)
    return "checked"
