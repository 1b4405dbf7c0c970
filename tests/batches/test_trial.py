"""DataParallel's first call finds out how to split and merge, or tells why it cannot."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import pydevsync
from pydevsync import DeviceWarning
from support.trials import (
    FORWARD_ROWS,
    TOLERANCES,
    FunctionModel,
    assert_as_on_one_device,
    in_float64,
    retrieval,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")


@pytest.fixture(autouse=True)
def clear_forward_rows():
    FORWARD_ROWS.clear()


def attention_with_a_mask_for_each_head(layer, x, mask):
    heads = layer(x).view(len(x), 3, 2, 2).transpose(1, 2).flatten(0, 1)
    return ((heads @ heads.mT + mask).softmax(-1) @ heads).view(len(x), -1)


def detection(layer, images):
    return [
        {"boxes": layer(image - image.new_tensor([1, 2, 3])[:, None]).tanh().sum(0)}
        for image in images
    ]


def distance_to_boxes(layer, x, targets):
    errors = [
        (row - item["boxes"]).square().sum() for row, item in zip(layer(x), targets, strict=True)
    ]
    return torch.stack(errors)


# Each has its forward function, and a function from the batch's length to the arguments.
RIGHT_PROGRAMS = {
    "passages for each query": (
        retrieval,
        lambda rows: (torch.randn(rows, 4), torch.randn(3 * rows, 4)),
    ),
    "passages first": (
        lambda layer, passages, queries: retrieval(layer, queries, passages),
        lambda rows: (torch.randn(3 * rows, 4), torch.randn(rows, 4)),
    ),
    "a mask for each head": (
        attention_with_a_mask_for_each_head,
        lambda rows: (torch.randn(rows, 3, 4), torch.randn(2 * rows, 3, 3)),
    ),
    "a table as long as the batch": (
        lambda layer, x, table: (layer(x) @ table.T).softmax(1) @ table,
        lambda rows: (torch.randn(rows, 4), torch.randn(8, 4)),
    ),
    "a table with a multiple of its length": (
        lambda layer, x, table: (layer(x) @ table.T).amax(1),
        lambda rows: (torch.randn(rows, 4), torch.randn(24, 4)),
    ),
    "a table first": (
        lambda layer, table, x: (layer(x) @ table.T).amax(1),
        lambda rows: (torch.randn(7, 4), torch.randn(rows, 4)),
    ),
    "a list of images": (detection, lambda rows: ([torch.randn(3, 4) for _ in range(rows)],)),
    "as many boxes as images": (
        distance_to_boxes,
        lambda rows: (torch.randn(rows, 4), [{"boxes": torch.randn(8, 4)} for _ in range(rows)]),
    ),
    "a state with the batch second": (
        lambda layer, x, state: (layer(x) + state.sum(0), state * 2),
        lambda rows: (torch.randn(rows, 4), torch.randn(3, rows, 4)),
    ),
    "all similarities": (
        lambda layer, images, texts: layer(images) @ texts.T,
        lambda rows: (torch.randn(rows, 4), torch.randn(rows, 4)),
    ),
    "a constant with as many rows as a chunk": (
        lambda layer, x: (layer(x), layer.weight * 2),
        lambda rows: (torch.randn(rows, 4),),
    ),
    "a number for each row in a list": (
        lambda layer, x: list(layer(x).sum(1)),
        lambda rows: (torch.randn(rows, 4),),
    ),
    "a list of means": (
        lambda layer, x: [layer(x).pow(power).mean() for power in (1, 2, 3, 4)],
        lambda rows: (torch.randn(rows, 4),),
    ),
    "a vector of means": (lambda layer, x: layer(x).mean(0), lambda rows: (torch.randn(rows, 4),)),
}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", RIGHT_PROGRAMS)
def test_one_trial_serves_every_size(devices, name, count):
    forward_fn, arguments = RIGHT_PROGRAMS[name]
    wrapped = wrap(devices, forward_fn, count, scalars="mean")
    assert_as_on_one_device(wrapped, *arguments(8))
    for rows in (6, 5, 9):
        FORWARD_ROWS.clear()
        assert_as_on_one_device(wrapped, *arguments(rows))
        assert len(FORWARD_ROWS) == count + 1  # the chunks and the reference, but no trial
    assert_as_on_one_device(wrapped, *arguments(1))


def test_gradients_follow_the_split_spec(devices):
    wrapped = wrap(devices, retrieval)
    reference = copy.deepcopy(wrapped.module).cpu().double()
    queries = torch.randn(8, 4)
    passages = torch.randn(24, 4)
    wrapped(queries, passages).mean().backward()
    reference(queries.double(), passages.double()).backward()
    torch.testing.assert_close(
        wrapped.module.layer.weight.grad, reference.layer.weight.grad, **TOLERANCES
    )


def test_a_trial_takes_few_rows(devices):
    wrap(devices, retrieval)(torch.randn(64, 4), torch.randn(192, 4))
    *in_trial, first, second = FORWARD_ROWS
    assert (first, second) == (32, 32)
    long_runs = [rows for rows in in_trial if rows > 5]
    assert len(long_runs) <= 3
    assert 4 <= len(in_trial) < 16


def test_while_several_specs_agree_none_is_cached(devices):
    def weighted(layer, x, weights):
        return layer(x) * weights.view(len(x), -1).mean(1, keepdim=True)

    wrapped = wrap(devices, weighted)
    assert_as_on_one_device(wrapped, torch.randn(4, 4), torch.ones(12))
    assert_as_on_one_device(wrapped, torch.randn(4, 4), torch.rand(12))


def test_an_unused_argument_is_tried_only_a_few_times(devices):
    wrapped = wrap(devices, lambda layer, x, unused: layer(x))
    calls = []
    for _ in range(6):
        FORWARD_ROWS.clear()
        wrapped(torch.randn(8, 4), torch.randn(8))
        calls.append(len(FORWARD_ROWS))
    assert min(calls[:4]) > 2 and calls[4:] == [2, 2]


def test_a_flag_or_another_mode_gets_its_own_trial(devices):
    def either(layer, x, other, mode):
        return (layer(x) @ other.T).amax(1) if mode == "table" else (layer(x) * other).sum(1)

    wrapped = wrap(devices, either)
    for mode in ("table", "rows", "table"):
        assert_as_on_one_device(wrapped, torch.randn(6, 4), torch.randn(6, 4), mode)


def in_batch_negatives(layer, queries, passages):
    labels = torch.arange(len(queries), device=queries.device)
    return F.cross_entropy(layer(queries) @ passages.T, labels)


def masked_by_the_longest_row(layer, x, lengths):
    mask = torch.arange(int(lengths.max()), device=x.device) < lengths[:, None]
    return layer(x) * mask


def message_passing(layer, x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], layer(x)[edges[0]])


# Each has its forward function, a function that makes the arguments, and the expected warning.
WRONG_PROGRAMS = {
    "in-batch negatives": (
        in_batch_negatives,
        lambda: (torch.randn(8, 4), torch.randn(8, 4)),
        "output differs by .* relates the rows",
    ),
    "in-batch negatives, nearly uniform": (
        in_batch_negatives,
        lambda: (torch.randn(8, 4), torch.randn(8, 4) / 100),
        "output differs by .* relates the rows",
    ),
    "a graph": (
        message_passing,
        lambda: (torch.randn(6, 4), torch.tensor([[0, 1, 2, 3, 4], [1, 2, 0, 4, 5]])),
        "a chunk raises IndexError.* a graph's edges",
    ),
    "time first": (
        lambda layer, x: {"states": layer(x).cumsum(0)},
        lambda: (torch.randn(10, 3, 4),),
        r"output\['states'\] differs .* Pass dim=1",
    ),
    "a mask sized by the longest row": (
        masked_by_the_longest_row,
        lambda: (torch.randn(6, 4), torch.tensor([2, 3, 2, 1, 4, 3])),
        "a chunk raises RuntimeError.* the longest row",
    ),
    "padding to the longest row": (
        lambda layer, x, lengths: layer(x)[:, : int(lengths.max())] * lengths[:, None],
        lambda: (torch.randn(6, 4), torch.tensor([2, 1, 3, 1, 4, 3])),
        r"output is \(6, 4\), but in the chunks \(3, 3\) and \(3, 4\).* total_length",
    ),
}


@pytest.mark.parametrize("name", WRONG_PROGRAMS)
def test_a_program_that_cannot_be_right_gets_a_warning(devices, name):
    forward_fn, arguments, message = WRONG_PROGRAMS[name]
    with pytest.raises(DeviceWarning, match=f"^DataParallel: no way of cutting .*{message}"):
        wrap(devices, forward_fn)(*arguments())


def test_a_wrong_program_warns_once_and_goes_on_as_torch_would(devices):
    wrapped = wrap(devices, in_batch_negatives)
    queries = torch.randn(8, 4)
    passages = torch.randn(8, 4)
    with pytest.warns(DeviceWarning, match="relates the rows"):
        wrapped(queries, passages)
    halves = zip(queries.chunk(2), passages.chunk(2), strict=True)
    expected = torch.stack([in_float64(wrapped.module, *half) for half in halves])
    torch.testing.assert_close(wrapped(queries, passages), expected, **TOLERANCES)


def test_a_wrong_program_gets_torchs_spec_if_only_that_runs(devices):
    def centred(layer, x, pairs):
        rows = layer(x) + pairs.view(len(x), 2, 4).sum(1)
        return rows - rows.mean(0)

    with pytest.warns(DeviceWarning, match="relates the rows"):
        assert wrap(devices, centred)(torch.randn(6, 4), torch.randn(12, 4)).shape == (6, 4)


def token_mean(layer, x, labels):
    return F.cross_entropy(layer(x), labels)


def test_scalars_that_reduce_in_another_way_get_a_warning(devices):
    x = torch.randn(8, 4)
    labels = torch.tensor([0, -100, 2, 3, 1, 1, 0, 2])
    wrap(devices, token_mean)(x, labels)
    wrap(devices, token_mean, scalars=lambda x, labels: (labels >= 0).sum())(x, labels)
    with pytest.raises(DeviceWarning, match="`scalars` combines it in another way"):
        wrap(devices, token_mean, scalars="mean")(x, labels)


def test_a_trial_that_runs_out_of_memory_warns_and_the_step_goes_on(devices):
    def needs_small_chunks(layer, x):
        if len(x) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return layer(x)

    with pytest.warns(DeviceWarning, match=r"could not be tried on one device \(OutOfMemoryError"):
        assert wrap(devices, needs_small_chunks, count=4)(torch.randn(8, 4)).shape == (8, 4)


def test_a_models_own_error_comes_without_a_warning(devices):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        wrap(devices, lambda layer, x: layer(x))(torch.randn(8, 5))


def test_the_trial_can_be_turned_off(devices):
    wrap(devices, retrieval, check=False)(torch.randn(8, 4), torch.randn(24, 4))
    pydevsync.install(check=False)
    try:
        wrap(devices, retrieval)(torch.randn(8, 4), torch.randn(24, 4))
    finally:
        pydevsync.uninstall()
    assert FORWARD_ROWS == [4] * 4


def test_the_trial_is_skipped_under_compilation_and_beside_a_process_group(devices):
    torch.compile(wrap(devices, lambda layer, x: layer(x)), backend="eager")(torch.randn(8, 4))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrap(devices, lambda layer, x: layer(x))(torch.randn(8, 4))
    finally:
        dist.destroy_process_group()
    assert FORWARD_ROWS == [4] * 4


@pytest.mark.parametrize("check", [True, False])
def test_under_torchs_name_an_unclear_output_is_merged_as_torch_would(devices, check):
    def losses(layer, x):
        terms = [layer(x).pow(power).mean() for power in (1, 2, 3, 4)]
        return torch.stack(terms[:3]), terms

    model = FunctionModel(losses).to(devices[0])
    x = torch.randn(8, 4)
    pydevsync.install(check=check)
    try:
        vector, terms = nn.DataParallel(model, devices[:2])(x)
    finally:
        pydevsync.uninstall()
    actual = vector.view(2, 3).mean(0), [term.mean() for term in terms]
    torch.testing.assert_close(actual, in_float64(model, x), **TOLERANCES)


@pytest.mark.parametrize(
    ("forward_fn", "shared"),
    [
        (lambda layer, x, table: layer(x) @ table.T, lambda: torch.randn(5, 4)),
        (lambda layer, x, factor: layer(x) * factor.item(), lambda: torch.tensor([0.5])),
    ],
    ids=["a table", "a number"],
)
def test_under_torchs_name_what_is_repeated_for_each_device_is_shared(devices, forward_fn, shared):
    model = FunctionModel(forward_fn).to(devices[0])
    pydevsync.install()
    try:
        wrapped = nn.DataParallel(model, devices[:4])
        for rows in (6, 7):
            x = torch.randn(rows, 4)
            value = shared()
            actual = wrapped(x, torch.cat([value] * 4))
            torch.testing.assert_close(actual, in_float64(model, x, value), **TOLERANCES)
    finally:
        pydevsync.uninstall()


@pytest.mark.parametrize(
    ("forward_fn", "value"),
    [
        (lambda layer, x, angles: layer(x) * angles, lambda: torch.randn(2).repeat(2)),
        (lambda layer, x, weights: layer(x) * weights.sum(), lambda: torch.ones(2)),
    ],
    ids=["one piece does not run", "equal numbers"],
)
def test_what_repeats_by_chance_stays_whole(devices, forward_fn, value):
    pydevsync.install()
    try:
        wrapped = nn.DataParallel(FunctionModel(forward_fn).to(devices[0]), devices[:2])
        x = torch.randn(6, 4)
        shared = value()
        actual = wrapped(x, shared)
    finally:
        pydevsync.uninstall()
    torch.testing.assert_close(actual, in_float64(wrapped.module, x, shared), **TOLERANCES)
