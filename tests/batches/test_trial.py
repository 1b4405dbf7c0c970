"""DataParallel's first call finds out how to cut and merge, or tells why it cannot."""

import copy
import random
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributions import (
    AffineTransform,
    Categorical,
    Independent,
    MultivariateNormal,
    Normal,
    TanhTransform,
    TransformedDistribution,
)

import pydevsync
from pydevsync import DataParallel, DeviceWarning

pytestmark = pytest.mark.filterwarnings("error::pydevsync.DeviceWarning")
NEAR = {"rtol": 1e-4, "atol": 1e-5, "check_device": False, "check_dtype": False}
FORWARD_ROWS = []


class Model(nn.Module):
    """``work(layer, ...)`` is its forward pass, whose rows it counts in a global list."""

    def __init__(self, work, layer=None):
        super().__init__()
        self.layer = nn.Linear(4, 4) if layer is None else layer
        self.work = work

    def forward(self, *args, **kwargs):
        FORWARD_ROWS.append(len([*args, *kwargs.values()][0]))
        return self.work(self.layer, *args, **kwargs)


@pytest.fixture(autouse=True)
def no_rows_yet():
    FORWARD_ROWS.clear()


def in_float64(model, *args):
    return copy.deepcopy(model).cpu().double()(*pydevsync.migrate(args, "cpu", dtype=torch.float64))


def assert_as_on_one_device(wrapped, *args):
    torch.testing.assert_close(wrapped(*args), in_float64(wrapped.module, *args), **NEAR)


def wrap(devices, work, count=2, layer=None, **options):
    return DataParallel(Model(work, layer).to(devices[0]), devices[:count], **options)


def retrieval(layer, queries, passages):
    scores = (layer(queries)[:, None] * layer(passages).view(len(queries), -1, 4)).sum(-1)
    return -scores.log_softmax(1)[:, 0].mean()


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
        (row - each["boxes"]).square().sum() for row, each in zip(layer(x), targets, strict=True)
    ]
    return torch.stack(errors)


# Each has its work, and a function from the batch's length to the arguments.
RIGHT_PROGRAMS = {
    "passages for each query": (retrieval, lambda n: (torch.randn(n, 4), torch.randn(3 * n, 4))),
    "passages first": (
        lambda layer, passages, queries: retrieval(layer, queries, passages),
        lambda n: (torch.randn(3 * n, 4), torch.randn(n, 4)),
    ),
    "a mask for each head": (
        attention_with_a_mask_for_each_head,
        lambda n: (torch.randn(n, 3, 4), torch.randn(2 * n, 3, 3)),
    ),
    "a table as long as the batch": (
        lambda layer, x, table: (layer(x) @ table.T).softmax(1) @ table,
        lambda n: (torch.randn(n, 4), torch.randn(8, 4)),
    ),
    "a table with a multiple of its length": (
        lambda layer, x, table: (layer(x) @ table.T).amax(1),
        lambda n: (torch.randn(n, 4), torch.randn(24, 4)),
    ),
    "a table first": (
        lambda layer, table, x: (layer(x) @ table.T).amax(1),
        lambda n: (torch.randn(7, 4), torch.randn(n, 4)),
    ),
    "a list of images": (detection, lambda n: ([torch.randn(3, 4) for _ in range(n)],)),
    "as many boxes as images": (
        distance_to_boxes,
        lambda n: (torch.randn(n, 4), [{"boxes": torch.randn(8, 4)} for _ in range(n)]),
    ),
    "a state with the batch second": (
        lambda layer, x, state: (layer(x) + state.sum(0), state * 2),
        lambda n: (torch.randn(n, 4), torch.randn(3, n, 4)),
    ),
    "all similarities": (
        lambda layer, images, texts: layer(images) @ texts.T,
        lambda n: (torch.randn(n, 4), torch.randn(n, 4)),
    ),
    "a constant with as many rows as a chunk": (
        lambda layer, x: (layer(x), layer.weight * 2),
        lambda n: (torch.randn(n, 4),),
    ),
    "a number for each row in a list": (
        lambda layer, x: list(layer(x).sum(1)),
        lambda n: (torch.randn(n, 4),),
    ),
    "a list of means": (
        lambda layer, x: [layer(x).pow(power).mean() for power in (1, 2, 3, 4)],
        lambda n: (torch.randn(n, 4),),
    ),
    "a vector of means": (lambda layer, x: layer(x).mean(0), lambda n: (torch.randn(n, 4),)),
}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", RIGHT_PROGRAMS)
def test_one_trial_serves_every_size(devices, name, count):
    work, arguments = RIGHT_PROGRAMS[name]
    wrapped = wrap(devices, work, count, scalars="mean")
    assert_as_on_one_device(wrapped, *arguments(8))
    for rows in (6, 5, 9):
        FORWARD_ROWS.clear()
        assert_as_on_one_device(wrapped, *arguments(rows))
        assert len(FORWARD_ROWS) == count + 1
    assert_as_on_one_device(wrapped, *arguments(1))


def test_gradients_follow_the_reading(devices):
    wrapped = wrap(devices, retrieval)
    reference = copy.deepcopy(wrapped.module).cpu().double()
    queries, passages = torch.randn(8, 4), torch.randn(24, 4)
    wrapped(queries, passages).mean().backward()
    reference(queries.double(), passages.double()).backward()
    torch.testing.assert_close(
        wrapped.module.layer.weight.grad, reference.layer.weight.grad, **NEAR
    )


def test_a_trial_takes_few_rows(devices):
    wrap(devices, retrieval)(torch.randn(64, 4), torch.randn(192, 4))
    *in_trial, first, second = FORWARD_ROWS
    assert (first, second) == (32, 32)
    assert sorted(in_trial)[-4] <= 5 and len(in_trial) < 16


def test_while_several_readings_agree_nothing_is_remembered(devices):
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
def test_a_program_that_cannot_be_right_is_told(devices, name):
    work, arguments, words = WRONG_PROGRAMS[name]
    with pytest.raises(DeviceWarning, match=f"^DataParallel: no way of cutting .*{words}"):
        wrap(devices, work)(*arguments())


def test_it_then_goes_on_as_torch_would_and_is_told_once(devices):
    wrapped = wrap(devices, in_batch_negatives)
    queries, passages = torch.randn(8, 4), torch.randn(8, 4)
    with pytest.warns(DeviceWarning, match="relates the rows"):
        wrapped(queries, passages)
    halves = zip(queries.chunk(2), passages.chunk(2), strict=True)
    expected = torch.stack([in_float64(wrapped.module, *half) for half in halves])
    torch.testing.assert_close(wrapped(queries, passages), expected, **NEAR)


def test_it_goes_on_with_torchs_reading_if_only_that_runs(devices):
    def centred(layer, x, pairs):
        rows = layer(x) + pairs.view(len(x), 2, 4).sum(1)
        return rows - rows.mean(0)

    with pytest.warns(DeviceWarning, match="relates the rows"):
        assert wrap(devices, centred)(torch.randn(6, 4), torch.randn(12, 4)).shape == (6, 4)


def token_mean(layer, x, labels):
    return F.cross_entropy(layer(x), labels)


def test_scalars_that_combine_in_another_way_are_told(devices):
    x, labels = torch.randn(8, 4), torch.tensor([0, -100, 2, 3, 1, 1, 0, 2])
    wrap(devices, token_mean)(x, labels)
    wrap(devices, token_mean, scalars=lambda x, labels: (labels >= 0).sum())(x, labels)
    with pytest.raises(DeviceWarning, match="`scalars` combines it in another way"):
        wrap(devices, token_mean, scalars="mean")(x, labels)


class Noise(nn.Module):
    def __init__(self, add_noise):
        super().__init__()
        self.add_noise = add_noise

    def forward(self, x):
        return self.add_noise(x)


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        tokens = x.view(len(x), 2, 2)
        return super().forward(tokens, tokens, tokens, need_weights=False)[0].flatten(1)


DISTURBANCES = {
    "dropout": lambda: nn.Dropout(0.7),
    "dropout in attention": lambda: SelfAttention(2, 1, dropout=0.5, batch_first=True),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm without state": lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    "instance norm": lambda: Noise(lambda x: F.instance_norm(x[:, None]).flatten(1)),
    "a sample": lambda: Noise(lambda x: x + torch.randn_like(x) * x.exp()),
    "stochastic depth": lambda: Noise(lambda x: x * (torch.rand_like(x[:, :1]) + 0.8).floor()),
    "a factor from numpy": lambda: Noise(lambda x: x * numpy.random.rand() * random.random()),
    "nothing": nn.Identity,
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", DISTURBANCES)
def test_noise_neither_sets_it_off_nor_hides_its_answer(devices, name, precision):
    warnings.filterwarnings("ignore", "DataParallel: batch norm")
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    layer = nn.Sequential(nn.Linear(4, 4), DISTURBANCES[name](), nn.Linear(4, 4)).to(dtype)
    x = torch.randn(8, 4, dtype=dtype)
    shapes = []

    def barely_grouped(layer, x, groups):
        shapes.append(len(groups))
        return layer(x) + groups.view(len(x), -1).mean(1, keepdim=True) / 20

    def barely_related(layer, x):
        return layer(x) + x.mean(0) / 20

    with torch.autocast(devices[0].type, torch.bfloat16, enabled=precision == "autocast"):
        wrap(devices, barely_grouped, layer=layer)(x, torch.randn(24, dtype=dtype))
        with pytest.raises(DeviceWarning, match="relates the rows"):
            wrap(devices, barely_related, layer=layer)(x)
    assert shapes == [12, 12]


def test_randomness_that_it_cannot_fix_is_no_reason_to_warn(devices):
    def noisy(layer, x):
        return layer(x) + torch.from_numpy(numpy.random.rand(len(x), 4)).to(x)

    assert wrap(devices, noisy)(torch.randn(8, 4)).shape == (8, 4)


HOOKED = []
HOOK_CALLS = 0


def global_hook(module, args, output):
    global HOOK_CALLS
    HOOK_CALLS += 1
    HOOKED.append(len(output))


class Recorder:
    def __init__(self):
        self.rows = {"seen": []}

    def __call__(self, module, args, output):
        self.rows["seen"].append(len(output))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8, 4, max_norm=0.5)
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.generator = torch.Generator().manual_seed(1)
        self.steps = []

    def forward(self, x, ids, notes):
        self.total.data.add_(x.sum())
        self.scale.data = self.scale.data * 2
        self.steps.append(len(x))
        notes.add(len(x))
        if self.steps == [3] and not hasattr(self, "extra"):
            self.extra = nn.Identity()
        return F.dropout(self.norm(x.mul_(2) + self.table(ids))) * random.random()


def test_it_leaves_no_trace(devices):
    warnings.simplefilter("ignore")

    def traces(check):
        global HOOK_CALLS
        HOOK_CALLS = 0
        HOOKED.clear()
        torch.manual_seed(0)
        random.seed(0)
        model = Stateful().to(devices[0])
        in_closure = []
        recorder = Recorder()
        model.norm.register_forward_hook(lambda module, args, out: in_closure.append(len(out)))
        model.norm.register_forward_hook(recorder)
        model.norm.register_forward_hook(global_hook)
        x = torch.randn(6, 4).to(devices[0])
        notes = set()
        DataParallel(model, devices[:2], check=check)(x, torch.arange(6), notes)
        numbers = [model.state_dict(), x, torch.get_rng_state(), random.random()]
        return numbers, [model.steps, notes, in_closure, recorder.rows, list(HOOKED), HOOK_CALLS]

    with_trial, without_trial = traces(check=True), traces(check=False)
    torch.testing.assert_close(with_trial[0], without_trial[0], rtol=0, atol=0)
    assert with_trial[1] == without_trial[1]


def test_a_hook_that_changes_values_applies_in_it(devices):
    wrapped = wrap(devices, lambda layer, x: layer(x))
    wrapped.module.layer.register_forward_hook(lambda module, args, out: out - out.mean(0))
    with pytest.raises(DeviceWarning, match="relates the rows"):
        wrapped(torch.randn(8, 4))


def test_the_real_step_under_autocast_has_its_gradients(devices):
    wrapped = wrap(devices, lambda layer, x: layer(x))
    with torch.autocast(devices[0].type, torch.bfloat16):
        output = wrapped(torch.ones(8, 4))
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert wrapped.module.layer.weight.grad.unique().tolist() == [8]


def test_a_model_that_differentiates_in_forward_is_tried_with_gradients(devices):
    def slopes(layer, x, groups):
        x = x.detach().requires_grad_()
        energy = (layer(x) * groups.view(len(x), -1).mean(1, keepdim=True)).square().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    assert_as_on_one_device(wrap(devices, slopes), torch.randn(8, 4), torch.randn(24))


def test_running_out_of_memory_is_said_and_the_step_goes_on(devices):
    def needs_small_chunks(layer, x):
        if len(x) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return layer(x)

    with pytest.warns(DeviceWarning, match=r"could not be tried on one device \(OutOfMemoryError"):
        assert wrap(devices, needs_small_chunks, count=4)(torch.randn(8, 4)).shape == (8, 4)


def test_a_models_own_error_comes_without_a_warning(devices):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        wrap(devices, lambda layer, x: layer(x))(torch.randn(8, 5))


def test_it_can_be_turned_off(devices):
    wrap(devices, retrieval, check=False)(torch.randn(8, 4), torch.randn(24, 4))
    pydevsync.install(check=False)
    try:
        wrap(devices, retrieval)(torch.randn(8, 4), torch.randn(24, 4))
    finally:
        pydevsync.uninstall()
    assert FORWARD_ROWS == [4] * 4


def test_it_is_skipped_under_compilation_and_beside_a_process_group(devices):
    torch.compile(wrap(devices, lambda layer, x: layer(x)), backend="eager")(torch.randn(8, 4))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrap(devices, lambda layer, x: layer(x))(torch.randn(8, 4))
    finally:
        dist.destroy_process_group()
    assert FORWARD_ROWS == [4] * 4


def test_a_compiled_layer_is_compiled_only_for_the_real_chunks(devices):
    graphs = []

    def backend(graph, inputs):
        graphs.append([len(each) for each in inputs if each.dim() == 2 and len(each) != 4])
        return graph

    torch.compiler.reset()
    layer = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend=backend, dynamic=False)
    wrap(devices, lambda layer, x: layer(x), layer=layer)(torch.randn(12, 4))
    assert graphs and all(rows == [6] for rows in graphs)


class Scorer(nn.Linear):
    def forward(self, queries, passages, extras=None):
        scores = (super().forward(queries)[:, None] * passages.view(len(queries), -1, 4)).sum(-1)
        if extras is not None:
            scores = scores * extras["table"].sum() + extras["by_time"].sum(0)[:, None]
        return {"scores": scores.T, "weight": self.weight * 2}


@pytest.mark.parametrize(
    "in_dims",
    [
        (0, 0, {"table": None, "by_time": 1}),
        {"queries": 0, 1: 0, "extras": {"table": None, "by_time": -1}},
    ],
    ids=["by position", "by name"],
)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_in_dims_and_out_dims_state_the_answer(devices, in_dims, by_keyword):
    model = Scorer(4, 4)
    extras = {"table": torch.randn(8), "by_time": torch.randn(8, 8)}
    call = {"queries": torch.randn(8, 4), "passages": torch.randn(32, 4), "extras": extras}
    expected = in_float64(model, *call.values())
    out_dims = {"scores": 1, "weight": None, "loss": 0}
    wrapped = DataParallel(
        model.to(devices[0]), devices[:2], in_dims=in_dims, out_dims=out_dims, check=False
    )
    actual = wrapped(**call) if by_keyword else wrapped(*call.values())
    torch.testing.assert_close(actual, expected, **NEAR)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"in_dims": (0, "1")}, TypeError, r"in_dims\[1\] is '1', but must be a dimension"),
        ({"out_dims": 0.0}, TypeError, "out_dims is 0.0"),
        ({"in_dims": {"query": 0}}, ValueError, "entry for 'query', but the model's arguments"),
        ({"in_dims": (0, 0, 0, 0)}, ValueError, "entry for 3"),
        ({"in_dims": ((0, 0),)}, ValueError, r"args\[0\] is float32 .* its dims are \(0, 0\)"),
        ({"in_dims": (0, 1)}, ValueError, r"args\[0\] is to be cut .* but the batch has 4"),
        ({"out_dims": {"score": 1}}, ValueError, r"has the items \['scores', 'weight'\]"),
    ],
)
def test_bad_dims(devices, options, error, words):
    with pytest.raises(error, match=words):
        model = Scorer(4, 4).to(devices[0])
        DataParallel(model, devices[:2], **options)(torch.randn(6, 4), torch.randn(12, 4))


def squashed(mean):
    transforms = [TanhTransform(cache_size=1), AffineTransform(mean.detach() * 0, 2.0)]
    return TransformedDistribution(Normal(mean, 1.0), transforms)


DISTRIBUTIONS = {
    "Normal": lambda mean: Normal(mean, 1.0),
    "Independent": lambda mean: Independent(Normal(mean, mean.exp()), 1),
    "Categorical": lambda mean: Categorical(logits=mean),
    "MultivariateNormal": lambda mean: MultivariateNormal(mean, torch.eye(4).to(mean)),
    "transformed": squashed,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_is_merged(devices, name):
    wrapped = wrap(devices, lambda layer, x: {"policy": DISTRIBUTIONS[name](layer(x))})
    x = torch.randn(8, 4)
    actual, expected = wrapped(x)["policy"], in_float64(wrapped.module, x)["policy"]
    assert (type(actual), actual.batch_shape) == (type(expected), expected.batch_shape)
    value = expected.sample()
    scores = actual.log_prob(value.to(devices[0], torch.float32))
    assert scores.requires_grad
    torch.testing.assert_close(scores, expected.log_prob(value), **NEAR | {"atol": 1e-3})


@pytest.mark.parametrize("check", [True, False])
def test_under_torchs_name_an_unclear_output_is_merged_as_torch_would(devices, check):
    def losses(layer, x):
        terms = [layer(x).pow(power).mean() for power in (1, 2, 3, 4)]
        return torch.stack(terms[:3]), terms

    model = Model(losses).to(devices[0])
    x = torch.randn(8, 4)
    pydevsync.install(check=check)
    try:
        vector, terms = nn.DataParallel(model, devices[:2])(x)
    finally:
        pydevsync.uninstall()
    actual = vector.view(2, 3).mean(0), [term.mean() for term in terms]
    torch.testing.assert_close(actual, in_float64(model, x), **NEAR)


@pytest.mark.parametrize(
    ("work", "shared"),
    [
        (lambda layer, x, table: layer(x) @ table.T, lambda: torch.randn(5, 4)),
        (lambda layer, x, factor: layer(x) * factor.item(), lambda: torch.tensor([0.5])),
    ],
    ids=["a table", "a number"],
)
def test_under_torchs_name_what_is_repeated_for_each_device_is_shared(devices, work, shared):
    model = Model(work).to(devices[0])
    pydevsync.install()
    try:
        wrapped = nn.DataParallel(model, devices[:4])
        for rows in (6, 7):
            x, value = torch.randn(rows, 4), shared()
            actual = wrapped(x, torch.cat([value] * 4))
            torch.testing.assert_close(actual, in_float64(model, x, value), **NEAR)
    finally:
        pydevsync.uninstall()


@pytest.mark.parametrize(
    ("work", "value"),
    [
        (lambda layer, x, angles: layer(x) * angles, lambda: torch.randn(2).repeat(2)),
        (lambda layer, x, weights: layer(x) * weights.sum(), lambda: torch.ones(2)),
    ],
    ids=["one piece does not run", "equal numbers"],
)
def test_what_repeats_by_chance_stays_whole(devices, work, value):
    pydevsync.install()
    try:
        wrapped = nn.DataParallel(Model(work).to(devices[0]), devices[:2])
        x, shared = torch.randn(6, 4), value()
        actual = wrapped(x, shared)
    finally:
        pydevsync.uninstall()
    torch.testing.assert_close(actual, in_float64(wrapped.module, x, shared), **NEAR)


def test_a_note_on_an_output_is_the_first_chunks(devices):
    class Result(dict):
        pass

    def noted(layer, x):
        result = Result(rows=layer(x))
        result.first_value = x[0, 0].item()
        return result

    x = torch.randn(8, 4)
    assert wrap(devices, noted)(x).first_value == x[0, 0].item()
