"""TensorDict in all its forms, against the package's own indexing, ``cat`` and ``to``."""

import pytest
import torch
from tensordict import MetaData, NonTensorStack, TensorDict, UnbatchedTensor, lazy_stack
from torch import nn

import pydevsync
from support import tensordict_forms
from support.tensordict_forms import FORMS, assert_same_batch, dense

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")
each_form = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)


def devices_of(batch):
    return {tensor.device for tensor in batch.values(include_nested=True, leaves_only=True)}


@each_form
def test_migrate_keeps_all_but_the_device(devices, make):
    batch = make()
    moved = pydevsync.migrate(batch, devices[1])
    assert_same_batch(moved, batch)
    assert devices_of(moved) <= {devices[1]}
    assert devices_of(batch) <= {torch.device("cpu")}
    assert moved.device == (None if batch.device is None else devices[1])
    assert (moved.names, moved.is_locked) == (batch.names, batch.is_locked)
    assert type(moved) is (TensorDict if make is FORMS["view"] else type(batch))


@each_form
@pytest.mark.parametrize("sizes", [None, [1, 3]])
def test_scatter_indexes_and_gather_joins(devices, make, sizes):
    batch = make()
    middle = 2 if sizes is None else sizes[0]
    pieces = pydevsync.scatter(batch, devices[:2], sizes=sizes)
    assert_same_batch(pieces[0], batch[:middle])
    assert_same_batch(pieces[1], batch[middle:])
    assert devices_of(pieces[1]) <= {devices[1]}
    joined = pydevsync.gather(pieces, "cpu")
    assert_same_batch(joined, batch)
    assert (joined.names, joined.is_locked) == (batch.names, batch.is_locked)
    assert type(joined) is (TensorDict if make is FORMS["view"] else type(batch))


@each_form
def test_an_empty_piece(devices, make):
    empty, whole = pydevsync.scatter(make(), devices[:2], sizes=[0, 4])
    assert empty.batch_size[0] == 0
    assert_same_batch(whole, make())


@each_form
def test_reductions_and_exchanges(devices, make):
    batch = make()
    copies = pydevsync.broadcast(batch, devices[:2])
    assert_same_batch(pydevsync.reduce(copies, op="max"), batch)
    assert_same_batch(pydevsync.reduce_scatter(copies, op="max")[1], batch[2:])
    assert_same_batch(pydevsync.all_to_all(copies)[1][2:], batch[2:])


def through_data_parallel(batch, devices):
    """Return the merged batch, and the rows that each device's replica was last given."""
    rows = {}

    class Echo(nn.Linear):
        def forward(self, batch):
            rows[self.weight.device] = len(batch)
            return batch

    wrapper = pydevsync.DataParallel(Echo(1, 1).to(devices[0]), devices[:2])
    return wrapper(batch), list(rows.values())


@each_form
@pytest.mark.distinct_devices(2)
def test_data_parallel_cuts_and_merges(devices, make):
    merged, rows = through_data_parallel(make(), devices)
    assert rows == [2, 2]
    assert_same_batch(merged, make())


@pytest.mark.slow
def test_every_form_between_ranks():
    assert pydevsync.launch(tensordict_forms.between_ranks, 2) == ["checked"] * 2


def test_other_dimensions(devices):
    words = NonTensorStack(*[NonTensorStack(f"a{row}", f"b{row}") for row in range(3)])
    batch = TensorDict(x=torch.randn(3, 2, 4), words=words, note="n", batch_size=[3, 2])
    columns = pydevsync.scatter(batch, devices[:2], dim=1)
    assert_same_batch(columns[1], batch[:, 1:])
    assert_same_batch(pydevsync.gather(columns, dim=1), batch)
    for dim in (2, -1):
        features = pydevsync.scatter(batch, devices[:2], dim=dim)
        assert features[1]["words"] == batch["words"] and features[1]["x"].shape == (3, 2, 2)
        assert_same_batch(pydevsync.gather(features, dim=dim), batch)


def test_notes_that_differ_are_joined_but_not_reduced():
    batches = [TensorDict(x=torch.ones(2), note=note, batch_size=[2]) for note in "ab"]
    assert pydevsync.gather(batches)["note"] == ["a", "a", "b", "b"]
    with pytest.raises(ValueError, match=r"trees\[1\]\['note'\] is 'b'"):
        pydevsync.all_reduce(batches)
    with pytest.raises(ValueError, match=r"\['note'\] differs between the trees"):
        pydevsync.reduce_scatter(batches)


def test_objects_that_cannot_follow_their_tensors_are_refused():
    batch = TensorDict(x=torch.ones(4), words=NonTensorStack(*"abcd"), batch_size=[4])
    with pytest.raises(ValueError, match=r"'words'.*counted from the front"):
        pydevsync.scatter(batch, ["cpu", "cpu"], dim=-1)


def test_what_belongs_to_the_whole_batch(devices):
    batch = dense()
    batch["settings"] = MetaData({"rate": 1}, batch_size=[4])
    piece = pydevsync.scatter(batch, devices[:2])[1].get("settings")
    assert type(piece) is MetaData and piece.data == {"rate": 1}
    batch["table"] = UnbatchedTensor(torch.ones(6))
    table = pydevsync.migrate(batch, devices[0]).get("table")
    assert type(table) is UnbatchedTensor and table.device == devices[0]
    with pytest.raises(ValueError, match=r"'table'.*UnbatchedTensor"):
        pydevsync.scatter(batch, devices[:2])


def ragged():
    return lazy_stack([TensorDict(x=torch.full((row + 1,), float(row))) for row in range(4)])


def test_a_ragged_stack_is_moved_and_reduced_but_not_cut_by_a_collective(devices):
    total = pydevsync.all_reduce(pydevsync.broadcast(ragged(), devices[:2]))[1]
    assert total[2]["x"].tolist() == [4, 4, 4] and total[2]["x"].device == devices[1]
    with pytest.raises(TypeError, match="members differ"):
        pydevsync.scatter(ragged(), devices[:2])


@pytest.mark.distinct_devices(2)
def test_data_parallel_deals_out_the_members_of_a_ragged_stack(devices):
    merged, rows = through_data_parallel(ragged(), devices)
    assert rows == [2, 2]
    expected = [member["x"].tolist() for member in ragged()]
    assert [member["x"].tolist() for member in merged] == expected


def test_a_write_reaches_the_stored_tensors_or_is_refused():
    stacks = [FORMS["lazy"](), FORMS["lazy"]()]
    pydevsync.all_reduce_(stacks)
    assert torch.equal(stacks[1]["x"], 2 * dense()["x"])
    source = dense()
    pydevsync.all_reduce_([source._get_sub_tensordict(slice(i, i + 2)) for i in (0, 2)])
    assert source["x"][0].tolist() == [6, 8, 10]
    picked = [source._get_sub_tensordict(torch.tensor([i, i + 2])) for i in (0, 1)]
    with pytest.raises(ValueError, match="a write to it would be lost"):
        pydevsync.all_reduce_(picked)


def test_gradients_reach_the_members_of_a_stack(devices):
    rows = [torch.ones(2, requires_grad=True) for _ in range(4)]
    pieces = pydevsync.scatter(lazy_stack([TensorDict(x=row) for row in rows]), devices[:2])
    (pieces[0]["x"].sum().cpu() + 3 * pieces[1]["x"].sum().cpu()).backward()
    assert [row.grad[0].item() for row in rows] == [1, 1, 3, 3]


def test_a_copy_of_shared_memory_is_not_locked(devices):
    assert not pydevsync.migrate(dense().share_memory_(), devices[0]).is_locked


def test_a_subclass_keeps_its_attributes(devices):
    batch = FORMS["subclass"]()
    batch.source = "train"
    assert pydevsync.scatter(batch, devices[:2])[1].source == "train"
