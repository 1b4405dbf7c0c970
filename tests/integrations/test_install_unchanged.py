"""What works in torch gives the same bits under install."""

import copy
import io
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pydevsync
from support.commands import run_python
from support.models import tiny
from support.numerics import HAS_TORCHSCRIPT, assert_same
from support.paths import CASES

pytestmark = pytest.mark.filterwarnings("ignore")
PADDING = torch.tensor([[False, False, False], [False, True, True]])
PROGRAMS = {}


def program(function):
    """Register a function whose results must be the same with and without install."""
    PROGRAMS[function.__name__] = function
    return function


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


def encoder():
    return nn.TransformerEncoder(encoder_layer(), 2).eval()


def nested(layout=torch.strided, **options):
    rows = [torch.randn(3, 8), torch.randn(5, 8)]
    return torch.nested.nested_tensor(rows, layout=layout, **options)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@program
def jagged_training():
    x = nested(torch.jagged, requires_grad=True)
    layer = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    heads = layer(x).unflatten(-1, (2, 4)).transpose(1, 2)
    output = F.scaled_dot_product_attention(heads, heads, heads)
    output.values().square().sum().backward()
    return x.grad.values(), layer[0].weight.grad


@program
def jagged_from_padded():
    x = torch.nested.narrow(torch.randn(2, 5, 3), 1, 0, torch.tensor([2, 4]), layout=torch.jagged)
    padded = x.contiguous().to_padded_tensor(0.0)
    return padded, torch.nested.masked_select(padded[..., 0], padded[..., 0] > 0).values()


@program
def jagged_compiled():
    return compiled(lambda x: x.sin() * 2)(nested(torch.jagged)).values()


@program
@torch.no_grad()
def nested_attention():
    x = nested()
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    return attention(x, x, x)[0].unbind(), encoder_layer()(x).unbind(), encoder()(x).unbind()


@program
@torch.no_grad()
def fast_path_at_padding():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    return model(x, x, src_key_padding_mask=PADDING), encoder()(x, src_key_padding_mask=PADDING)


@program
@torch.no_grad()
def fast_path_of_a_subclass():
    class Layer(nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(x) * 2

    return Layer(8, 2, 16, batch_first=True).eval()(nested()).unbind()


@program
@torch.no_grad()
def no_fast_path_under_the_programs_own_mode():
    with torch.overrides.BaseTorchFunctionMode():
        return encoder()(torch.randn(2, 3, 8), src_key_padding_mask=PADDING)


@program
@torch.no_grad()
def scripted_and_traced_transformers():
    x = torch.randn(2, 3, 8)
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    archive = io.BytesIO()
    torch.jit.save(torch.jit.script(model), archive)
    archive.seek(0)
    return torch.jit.load(archive)(x, x), torch.jit.trace(encoder(), x)(x)


@program
@torch.no_grad()
def exported_and_compiled_transformers():
    x = torch.randn(2, 3, 8)
    return torch.export.export(encoder(), (x,)).module()(x), compiled(encoder())(x)


@program
def shapes_from_a_meta_model():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(10, 8), encoder_layer(), nn.Linear(8, 3))
        bag = nn.EmbeddingBag(10, 4)
    ids = torch.tensor([[1, 2]])
    return model(ids), bag(ids)


def test_a_meta_layer_gives_shapes_where_torch_gives_uninitialized_memory():
    with torch.device("meta"):
        layers = [nn.Conv1d(2, 3, 1), nn.Linear(4, 5, bias=False)]
    x = torch.ones(1, 2, 4)
    for layer in layers:
        with pydevsync.auto_align():
            output = layer(x)
        assert output.is_meta
        assert output.shape == layer(x).shape


class Logged(torch.Tensor):
    """It knows a few functions, and records them."""

    names = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func not in (torch.add, torch.cat, torch.Tensor.to, torch.Tensor.copy_):
            return NotImplemented
        cls.names.append(func.__name__)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@program
def a_subclass_that_records_and_refuses():
    Logged.names.clear()
    x = torch.randn(3).as_subclass(Logged)
    results = torch.add(x, x), torch.cat([x, x], dim=0), x.to("cpu", torch.float64)
    return results, torch.zeros(3).copy_(x), len(Logged.names)


@program
def sparse_quantized_and_masked():
    x = torch.randn(3, 3)
    masked = torch.masked.masked_tensor(x, x > 0)
    quantized = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    return x.to_sparse() @ x, x.to_sparse_csr() @ x, quantized.dequantize(), masked.sum().get_data()


@program
def copies_and_pickles():
    model = encoder()
    return copy.deepcopy(model).state_dict(), pickle.loads(pickle.dumps(model)).state_dict()


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        return 3 * x**2 * grad_output


@program
def function_transforms():
    x = torch.randn(4, 3)
    gradient = torch.vmap(torch.func.grad(lambda row: Cube.apply(row).sum()))
    return gradient(x), torch.func.hessian(lambda row: row.sin().prod())(x[0])


@program
def one_graph_with_higher_order_operators():
    def function(x):
        y = checkpoint(torch.sin, Cube.apply(x), use_reentrant=False)
        return torch.cond(y.sum() > 0, torch.cos, torch.tanh, (y,))

    x = torch.randn(3, requires_grad=True)
    compiled(function)(x).sum().backward()
    return x.grad


@program
def one_graph_with_copies_and_a_hook():
    def function(x):
        x.register_hook(lambda gradient: gradient * 2)
        y = torch.zeros(2, 3, device=x.device)
        y[0] = x.to("cpu", torch.float64).type_as(y)
        y[1].copy_(torch.as_tensor(x, device="cpu") * torch.tensor([1, 2, 3]))
        return F.cross_entropy(y, y.new_tensor([0, 1], dtype=torch.long))

    x = torch.randn(3, requires_grad=True)
    compiled(function)(x).backward()
    return x.grad


@program
def an_optimizers_step_in_one_graph():
    weights = [torch.randn(3, requires_grad=True) for _ in range(2)]
    gradients = [torch.randn(3) for _ in weights]

    @torch.no_grad()
    def step():
        options = {"weight_decay": 0.1, "momentum": 0, "lr": 0.1, "dampening": 0}
        torch.optim._functional.sgd(
            weights,
            gradients,
            [None, None],
            foreach=True,
            nesterov=False,
            maximize=False,
            **options,
        )

    compiled(step)()
    return weights


# These compile, export or script, or load much of torch's compiler.
SLOW_PROGRAMS = {
    jagged_training,
    jagged_from_padded,
    jagged_compiled,
    scripted_and_traced_transformers,
    exported_and_compiled_transformers,
    shapes_from_a_meta_model,
    one_graph_with_higher_order_operators,
    one_graph_with_copies_and_a_hook,
    an_optimizers_step_in_one_graph,
}


@pytest.fixture
def _uninstall():
    yield
    pydevsync.uninstall()


@pytest.mark.usefixtures("_uninstall")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if function in SLOW_PROGRAMS else [])
        for name, function in PROGRAMS.items()
    ],
)
def test_the_result_is_torchs(name):
    if name.startswith("scripted_and_traced") and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    # Ours runs first, since TorchScript would otherwise reuse what it has compiled.
    pydevsync.install()
    torch.manual_seed(0)
    actual = PROGRAMS[name]()
    pydevsync.uninstall()
    torch.manual_seed(0)
    expected = PROGRAMS[name]()
    if name == "exported_and_compiled_transformers" and torch.__version__ >= "2.16":
        # Under any function mode, torch 2.16 compiles attention to a form that rounds otherwise.
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
    else:
        assert_same(actual, expected)


@pytest.mark.usefixtures("_uninstall")
def test_nothing_is_said_of_a_transformers_step_on_the_cpu(capsys):
    model = tiny("GPT2", "LMHeadModel")
    ids = torch.randint(9, (2, 4))
    pydevsync.install()
    model(ids, labels=ids).loss.backward()
    assert "pydevsync" not in capsys.readouterr().err


@pytest.mark.virtual
@torch.no_grad()
def test_attention_is_still_aligned_around_its_fast_path(devices):
    gain = torch.rand(16, device=devices[0])
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=lambda x: x * gain, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    x = torch.randn(2, 3, 8)
    with pydevsync.auto_align():
        output = model(x)
    gain = gain.cpu().double()
    torch.testing.assert_close(output.cpu(), model.double()(x.double()).float())


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch 2.10 cannot compile this itself")
def test_what_torch_takes_across_devices_stays_in_one_graph(devices):
    embedding = nn.Embedding(5, 2, device="meta").requires_grad_(False)

    def function(x, host, index):
        y = x.reshape_as(host).clone()
        y[0, :] = host[1]
        y[index, 0] = x[:1]
        return y, embedding(index)

    operands = torch.randn(4, device=devices[0]), torch.randn(2, 2), torch.tensor([1])
    with pydevsync.auto_align():
        actual = compiled(function)(*operands)
    assert_same(actual, function(*operands))


class Offloaded(torch.Tensor):
    """A weight that stays on the host in half its size, and expands where the input is."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.linear:
            return super().__torch_function__(func, types, args, kwargs)
        x, weight = args
        return F.linear(x, weight.as_subclass(torch.Tensor).to(x))

    def to(self, *args, **kwargs):
        raise AssertionError("it must stay on the host")


@pytest.mark.parametrize("strict", [False, True])
def test_a_subclass_may_take_operands_from_several_devices(devices, strict):
    weight = torch.randn(2, 3).half().as_subclass(Offloaded)
    x = torch.randn(4, 3, device=devices[0])
    with pydevsync.auto_align(strict=strict) as alignment:
        output = F.linear(x, weight)
    torch.testing.assert_close(output, F.linear(x, weight))
    assert alignment.moves == []


@pytest.mark.slow
@pytest.mark.parametrize("start", ["pydevsync.install()", "pydevsync.auto_align().__enter__()"])
def test_a_process_ends_quietly_with_the_patches_in_place(start):
    done = run_python(f"import pydevsync; kept = {start}")
    assert (done.returncode, done.stderr) == (0, "")


def run_catalogue(*options):
    """Return, for each form, how many samples gave the same result as in stock torch."""
    pytest.importorskip("expecttest", reason="torch's catalogue of modules imports it")
    command = [sys.executable, CASES / "catalogue.py", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert "fails in torch" not in counts.get("eager", {})
    return {form: count["same"] for form, count in counts.items()}


@pytest.mark.slow
def test_a_few_modules_of_torchs_catalogue():
    modules = ["nn.Embedding", "nn.BatchNorm1d", "nn.CrossEntropyLoss", "nn.TransformerEncoder"]
    counts = run_catalogue("--samples", "1", "--modules", *modules)
    assert counts["eager"] == 2 * len(modules)
    if HAS_TORCHSCRIPT:
        assert counts["scripted"] == counts["eager"]
    assert counts["compiled"] >= len(modules)


@pytest.mark.slow
@pytest.mark.catalogue
@pytest.mark.timeout(0)
@pytest.mark.parametrize("form", ["eager", "scripted", "compiled", "meta"])
def test_all_of_torchs_catalogue(form):
    assert run_catalogue("--forms", form)[form] > 500
