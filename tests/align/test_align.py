"""auto_align repairs calls whose operands are on several devices, and leaves others alone."""

import functools
import inspect
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pydevsync
from cases import mixed_devices as cases
from pydevsync import DeviceMismatch, auto_align
from pydevsync._align import moves
from pydevsync.testing import faulty_pair
from support.models import tiny, train
from support.numerics import assert_same, leaf

CPU = torch.device("cpu")
NEAR = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


@pytest.fixture(
    params=[
        pytest.param("two accelerators", marks=pytest.mark.distinct_devices(2)),
        "cpu first",
        "cpu second",
    ]
)
def pair(request, devices):
    return {
        "two accelerators": devices[:2],
        "cpu first": (CPU, devices[1]),
        "cpu second": (devices[1], CPU),
    }[request.param]


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("fast_loss", [False, True])
def test_the_cases_match_one_device(pair, case, fast_loss):
    with auto_align(fast_loss=fast_loss):
        actual = case(*pair)
    torch.testing.assert_close(actual, case(CPU, CPU), **NEAR)


BINARY = (
    "add sub mul div pow remainder fmod atan2 maximum minimum hypot logaddexp xlogy copysign eq lt "
    "isclose allclose equal logical_and matmul mm inner kron dist cdist tensordot isin add_ mul_ "
    "div_ pow_ clamp_min_ copy_ __iadd__ __rsub__ __matmul__ __rpow__"
)


def call_binary(name, x, y, i):
    owner = torch.Tensor if hasattr(torch.Tensor, name) else torch
    return getattr(owner, name)(x, y)


# x is on one device. y, and the indices i, are on the other.
OPERATIONS = {
    **{name: functools.partial(call_binary, name) for name in BINARY.split()},
    "einsum": lambda x, y, i: torch.einsum("ij,jk,ki->i", x, y, x),
    "addmm_": lambda x, y, i: x.addmm_(y, y),
    "lerp": lambda x, y, i: torch.lerp(x, y, weight=y),
    "clamp": lambda x, y, i: x.clamp(min=y[0, 0], max=y + 1),
    "solve": lambda x, y, i: torch.linalg.solve(x + 4 * torch.eye(4), y),
    "block_diag": lambda x, y, i: torch.block_diag(x, y),
    "meshgrid": lambda x, y, i: torch.meshgrid(x[0], y[0], indexing="ij"),
    "stack of numbers": lambda x, y, i: torch.stack([x.sum(), y.sum()]),
    "gather": lambda x, y, i: x.gather(0, i.expand(4, 4)),
    "index_select": lambda x, y, i: torch.index_select(x, dim=1, index=i),
    "index_add_": lambda x, y, i: x.index_add_(0, i, y),
    "index_put_": lambda x, y, i: x.index_put_((i,), y, accumulate=True),
    "scatter_": lambda x, y, i: x.scatter_(1, i.expand(4, 4), y),
    "masked_scatter_": lambda x, y, i: x.masked_scatter_(y > 1, y),
    "setitem": lambda x, y, i: x.__setitem__((slice(None), i), y),
    "write through an index": lambda x, y, i: x[i[0]].add_(y[0]),
    "searchsorted": lambda x, y, i: torch.searchsorted(x.sort().values, y),
    "repeat_interleave": lambda x, y, i: x.repeat_interleave(i, 0),
    "embedding": lambda x, y, i: F.embedding(i, x, max_norm=1.0),
    "conv": lambda x, y, i: F.conv1d(x[None], y[..., None], y[0]),
    "instance_norm": lambda x, y, i: F.instance_norm(y[None], x[0], x[1]),
    "native_batch_norm": lambda x, y, i: torch.native_batch_norm(
        y, None, None, x[0], x[1], True, 0.1, 1e-5
    ),
    "a private batch norm": lambda x, y, i: torch._native_batch_norm_legit(
        y, None, None, x[0], x[1], True, 0.1, 1e-5
    ),
    "addbmm": lambda x, y, i: x.addbmm(y[None], y[None]),
    "mse_loss": lambda x, y, i: F.mse_loss(x, y),
    "nll_loss": lambda x, y, i: F.nll_loss(x, i, y[0]),
    "operator": lambda x, y, i: torch.ops.aten.add_.Tensor(x[0], y.sum(0)),
    "two outs": lambda x, y, i: tuple(torch.sort(y[0], out=(x[0], i))),
    "foreach": lambda x, y, i: torch._foreach_addcmul([x, y], [y, y], [y, x], [2.0, 3.0]),
    "foreach with a factor": lambda x, y, i: torch._foreach_mul_([x, y], y.sum()),
    "attention": lambda x, y, i: F.scaled_dot_product_attention(x[None], y[None], y[None]),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operators_and_what_they_write(pair, name):
    def run(a, b):
        torch.manual_seed(0)
        operands = (
            (torch.rand(4, 4) + 0.5).to(a),
            (torch.rand(4, 4) + 0.5).to(b),
            torch.tensor([3, 0, 1, 2]).to(b),
        )
        return OPERATIONS[name](*operands), operands

    with auto_align():
        result, operands = run(*pair)
    torch.testing.assert_close((result, operands), run(CPU, CPU), **NEAR)
    assert [operand.device for operand in operands] == [pair[0], pair[1], pair[1]]


def test_a_write_that_nothing_announces_is_not_lost(pair):
    def accumulate(source, total):
        if torch.overrides.has_torch_function((source, total)):
            return torch.overrides.handle_torch_function(accumulate, (source, total), source, total)
        total += source.sum(0)

    total = torch.zeros(2, device=pair[0])
    with auto_align():
        accumulate(torch.ones(9, 2, device=pair[1]), total)
    assert total.tolist() == [9, 9]


@pytest.mark.distinct_devices(2)
def test_the_chosen_device_and_the_log_of_moves(devices, monkeypatch):
    big = torch.ones(9, 9).to(devices[1])
    small = torch.ones(9).to(devices[0])
    host = torch.ones(99, 9)
    with auto_align() as alignment:
        for _ in range(3):
            result = small + big
            line = inspect.currentframe().f_lineno - 1
        assert result.device == devices[1]
        assert (host * small).device == devices[0]
    assert alignment.moves[1] == moves.Move(
        __file__, line, "add", source=str(devices[0]), target=str(devices[1]), count=3, bytes=108
    )
    monkeypatch.setattr(moves, "MAX_ENTRIES", 2)
    with alignment:
        for operation in (torch.mul, torch.sub, torch.div):
            operation(small, big)
    assert [(move.file, move.count) for move in alignment.moves[2:]] == [("(other lines)", 3)]


@pytest.mark.parametrize(("count", "words"), [(1, "1 move"), (2000, "2,000 moves")])
def test_a_move_reads_as_one_line(count, words):
    move = moves.Move("train.py", 7, "add", "cuda:0", "cuda:1", count=count, bytes=4096)
    assert str(move) == f"train.py:7: add, cuda:0 to cuda:1, {words}, 4,096 bytes"


@pytest.mark.parametrize("strict", [False, True])
def test_what_torch_accepts_is_left_alone(devices, strict):
    x = torch.ones(4, 4, device=devices[0])
    other = torch.full((4, 4), 2.0, device=devices[1])
    two = torch.tensor(2)
    with auto_align(strict=strict) as alignment:
        assert (x * two)[torch.tensor([1, 2])].device == x.view_as(other).device == devices[0]
        assert x.to(other).device == x.type_as(other).device == devices[1]
        x.copy_(other)[0] = other[0]
        assert torch.ones(4).narrow(0, 0, two.to(devices[0])).is_cpu
        torch._foreach_add_([x, other], [x, other])
        assert (torch.ones(3, device="meta") * two).is_meta
    assert alignment.moves == []


@pytest.mark.virtual
def test_no_copy_is_cached_and_a_bad_pair_is_avoided(devices, unprobed):
    weight = torch.ones(2, device=devices[0])
    x = torch.ones(3, 2, device=devices[1])
    with (
        auto_align(),
        faulty_pair(*devices[:2], "zeros"),
        pytest.warns(RuntimeWarning, match="through the host"),
    ):
        first = x * weight
        weight.data.mul_(2)
        assert (first.sum().item(), (x * weight).sum().item()) == (6, 12)


@pytest.mark.parametrize("construct", ["reentrant", "non-reentrant", "custom function"])
@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
def test_backward(pair, construct, inside):
    def run(a, b):
        torch.manual_seed(0)
        x, gain = leaf(5, 3, device=a), leaf(3, device=b)
        with auto_align():
            if construct == "custom function":
                output = cases.Gate.apply(x, gain)
            else:
                is_reentrant = construct == "reentrant"
                output = checkpoint(lambda x: (x * gain).sin(), x, use_reentrant=is_reentrant)
            if inside:
                x.register_hook(lambda gradient: gradient.clone().mul_(gain.detach()))
                output.sum().backward()
        if not inside:
            output.sum().backward()
        return x.grad, gain.grad

    torch.testing.assert_close(run(*pair), run(CPU, CPU), **NEAR)


def test_a_custom_function_bound_early_with_inputs_that_need_no_gradient(pair):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, number, frozen, x, gain):
            ctx.factor = number * frozen
            ctx.save_for_backward(x, gain)
            return ctx.factor * x * gain

        @staticmethod
        def backward(ctx, grad_output):
            x, gain = ctx.saved_tensors
            grad_output = grad_output * ctx.factor
            return None, None, grad_output * gain, (grad_output * x).sum(0)

    scale = Scale.apply

    def run(a, b):
        torch.manual_seed(0)
        x, gain = leaf(5, 3, device=a), leaf(6, device=b)
        with auto_align():
            output = scale(2, torch.arange(3.0).to(b), x, gain.chunk(2)[1])
        output.sum().backward()
        return x.grad, gain.grad

    torch.testing.assert_close(run(*pair), run(CPU, CPU), **NEAR)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.distinct_devices(2)
def test_an_optimizer_whose_state_was_left_behind(devices, options):
    results = []
    for later_device in (devices[0], devices[1]):
        torch.manual_seed(0)
        layer = nn.Linear(3, 2).to(devices[0])
        optimizer = torch.optim.Adam(layer.parameters(), 0.1, **options)
        with auto_align():
            for _ in range(3):
                layer(torch.ones(3)).square().sum().backward()
                nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
                optimizer.step()
                layer.to(later_device)
        results.append(layer.state_dict())
    torch.testing.assert_close(*results, **NEAR)


@pytest.mark.distinct_devices(2)
def test_compile_still_compiles(devices):
    graphs = []

    def recording_backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    function = torch.compile(lambda x, y: (x.sin() * y).cos(), backend=recording_backend)
    x = torch.randn(3)
    with auto_align():
        assert_same(function(x, x), (x.sin() * x).cos())
        assert len(graphs) == 1
        assert_same(function(x.to(devices[0]), x.to(devices[1])), (x.sin() * x).cos())


@pytest.mark.distinct_devices(4)
def test_as_a_decorator_in_workers_and_nested(devices):
    off_device = torch.ones(2, device=devices[3])

    class Net(nn.Module):
        def forward(self, x):
            return x + off_device

    @auto_align()
    def run():
        with pytest.raises(DeviceMismatch), auto_align(strict=True):
            off_device + torch.ones((), device=devices[0])
        with torch.device("cpu"):
            return pydevsync.DataParallel(Net(), devices[:2])(torch.ones(6, 2))

    assert run().sum() == run().sum() == 24
    with pytest.raises(RuntimeError, match="Expected all tensors"):
        off_device + torch.ones(2)


def test_other_threads_are_not_aligned(pair):
    errors = []

    def work():
        with pytest.raises(RuntimeError) as caught:
            cases.Gate.apply(leaf(2, device=pair[0]), leaf(2, device=pair[1]))
        errors.append(caught.value)

    with auto_align():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert len(errors) == 1


def test_fast_loss():
    logits, labels = leaf(200, 999), torch.randint(999, (200,))
    with auto_align(fast_loss=True):
        loss = nn.CrossEntropyLoss(label_smoothing=0.1)(logits, labels)
        with pytest.raises(ValueError, match="batch_size"):
            F.cross_entropy(logits, labels[1:])
    assert loss.grad_fn.name() == "LossFunctionBackward"
    torch.testing.assert_close(loss, F.cross_entropy(logits, labels, label_smoothing=0.1))


class Pinned(torch.Tensor):
    def to(self, *args, **kwargs):
        raise AssertionError("it has side state")


@pytest.mark.distinct_devices(2)
def test_refusals_come_before_any_write(devices):
    a = torch.zeros(4, 4, device=devices[0])
    b = torch.ones(4, 4, device=devices[1])
    meta = torch.ones(4, 4, device="meta")
    host = torch.zeros(4, 4)
    indices = torch.zeros(1, dtype=torch.long, device=devices[1]).expand(4)
    for options, refused_call, message in [
        (
            {"strict": True},
            lambda: a.add_(b),
            rf"(?s)add_ at .*test_align.py:\d+.*on {a.device}.*on {b.device}"
            rf".*\.to\(.{a.device}.\)",
        ),
        ({"max_bytes": 63}, lambda: a.add_(b), "max_bytes is 63"),
        ({"max_bytes": 63}, lambda: torch._foreach_add_([a[0], a], [b[0], b]), "max_bytes"),
        ({}, lambda: host.add_(meta), "meta device"),
        ({}, lambda: F.linear(host, meta), "meta device"),
        ({}, lambda: a.add_(b.as_subclass(Pinned)), "a Pinned|A Pinned"),
        (
            {},
            lambda: torch.max(
                b, 0, out=(torch.zeros(99, device=devices[0])[:4].as_subclass(Pinned), indices)
            ),
            "written back",
        ),
    ]:
        with pytest.raises(DeviceMismatch, match=message), auto_align(**options):
            refused_call()
        assert not a.any() and not host.any()


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("shape", [(), (3,)], ids=str)
def test_the_programs_own_errors_pass_through(devices, strict, shape):
    with (
        auto_align(strict=strict),
        pytest.raises(RuntimeError, match="must match the size") as caught,
    ):
        torch.addcmul(
            torch.ones(2, device=devices[0]),
            torch.ones(3, device=devices[0]),
            torch.ones(shape, device=devices[0] if shape else CPU),
        )
    assert type(caught.value) is RuntimeError


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = tiny("Llama", "Model", use_cache=False)
        self.head = nn.Linear(16, 97)

    def forward(self, input_ids, labels):
        logits = self.head(self.body(input_ids).last_hidden_state)
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels.flatten())}


@pytest.mark.distinct_devices(2)
def test_trainer_trains_a_split_model_that_takes_its_own_loss(devices, tmp_path):
    def split_model(trainer):
        trainer.model.body.to(devices[0])
        trainer.model.head.to(devices[1])
        trainer.accelerator.device_placement = False

    with auto_align():
        actual = train(OwnLoss(), tmp_path, prepare=split_model)
    torch.testing.assert_close(actual, train(OwnLoss(), tmp_path), rtol=1e-4, atol=1e-5)


@pytest.mark.distinct_devices(2)
def test_grad_outputs_and_the_results_of_hooks_go_to_their_tensors_device(devices):
    x = leaf(3, device=devices[0])
    mask = torch.full((3,), 2.0, device=devices[1])
    with auto_align():
        x.register_hook(lambda gradient: mask * gradient)
        (x * 3).backward(torch.ones(3))
        assert_same(torch.autograd.grad(x * 3, x, grad_outputs=[mask]), [torch.full((3,), 12.0)])
    assert x.grad.tolist() == [6] * 3


def test_legal_mixes_compile_in_one_graph(devices):
    def legal(x, host, index):
        return host[0] * x[index] + host.to(x)

    torch.compiler.reset()
    operands = torch.ones(3, device=devices[0]), torch.ones(2), torch.tensor([0, 2])
    with auto_align():
        assert_same(
            torch.compile(legal, fullgraph=True, backend="eager")(*operands), legal(*operands)
        )


def test_a_decorated_generator(pair):
    @auto_align()
    def sums():
        yield torch.ones(1, device=pair[0]) + torch.ones(1, device=pair[1])

    assert [total.item() for total in sums()] == [2]


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_the_encoders_fast_path_is_kept():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x = torch.randn(2, 3, 8)
    padding = torch.tensor([[False] * 3, [False, True, True]])
    expected = encoder(x, src_key_padding_mask=padding)
    with auto_align():
        assert_same(encoder(x, src_key_padding_mask=padding), expected)
