"""DataParallel: splitting, merging, workers, errors and real models."""

import copy
import gc
import pickle
import threading
import time
import traceback
import types
import warnings

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import pydevsync
from cases import replicas as cases
from pydevsync import DataParallel, Replicated, Split, _tree
from pydevsync._parallel import workers
from pydevsync.testing import check_streams
from pydevsync.testing._comm import stock_data_parallel
from support.commands import run_python
from support.models import batch, gradients, split, tiny, train
from support.numerics import assert_same

NEAR = {"rtol": 1e-4, "atol": 1e-5, "check_device": False}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def counted_labels(x, labels):
    return (labels != -100).sum()


def outcome(module, model, args, kwargs):
    leaves, _ = _tree.flatten(model(*args, **kwargs), "test", "output")
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    sum((t.cpu().flatten() * torch.linspace(1, 2, t.numel())).sum() for t in tensors).backward()
    others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)]
    return [tensors, gradients(module), list(module.buffers())], others


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize(
    "case", cases.CASES + cases.MATCH_OR_REFUSE, ids=lambda case: case.__name__
)
def test_the_cases_match_one_device(devices, case, count):
    module, args, kwargs = case()
    expected, others = outcome(module, module, args, kwargs)
    module, args, kwargs = case()
    wrapped = DataParallel(
        module.to(devices[0]),
        devices[:count],
        scalars=counted_labels if "labels" in kwargs else "mean",
    )
    if case in cases.MATCH_OR_REFUSE:
        with pytest.raises(RuntimeError, match="Expected hidden size"):
            DataParallel(module, devices[:count], check=False)(*args)
    actual = outcome(module, wrapped, args, kwargs)
    torch.testing.assert_close(actual[0], expected, **NEAR)
    assert actual[1] == others


@pytest.mark.parametrize("rows", [0, 1, 2, 3, 5, 8, 9])
@pytest.mark.parametrize("scalars", ["stack", "mean"])
def test_no_row_is_dropped_or_repeated(devices, rows, scalars):
    def forward(x, names, records, array, layers, shared):
        assert len(x) == len(names) == len(records) == len(array) == len(layers[0])
        assert shared.shape == (11, 11) and len(layers) == 11
        return {
            "x": x,
            "names": list(names),
            "ids": [r["id"] for r in records],
            "array": array,
            "flat": x.flatten(),
        }

    x, names = torch.randn(rows, 13), tuple(map(str, range(rows)))
    records = [{"id": row, "box": torch.ones(12 + row)} for row in range(rows)]
    output = DataParallel(Function(forward), devices[:4], scalars=scalars)(
        x, names, records, numpy.arange(rows), [x] * 11, shared=torch.eye(11)
    )
    assert (output["names"], output["ids"], output["array"].tolist()) == (
        list(names),
        *[list(range(rows))] * 2,
    )
    assert_same([output["x"], output["flat"]], [x, x.flatten()])


def test_hints_and_another_dimension(devices):
    def forward(x, table, images):
        assert table.shape == (4, 4) and len(images) == x.shape[1]
        return (
            x @ table,
            Replicated(table),
            Split(x.mean(0), 0),
            Split([image.sum() for image in images], 0),
        )

    x, table, images = torch.randn(3, 4, 4), torch.randn(4, 4), list(torch.ones(4, 4, 4))
    expected = x @ table, table, x.mean(0), [torch.tensor(16.0)] * 4
    for ids in (devices[:2], devices[:1], []):
        output = DataParallel(Function(forward), ids, dim=1)(x, Replicated(table), Split(images, 0))
        torch.testing.assert_close(output, expected, **NEAR)
    with pytest.raises(ValueError, match="but the batch has 3"):
        DataParallel(Function(forward), devices[:2])(Split(x, 1), Split(x, 0), images)


def test_scalars(devices):
    x = torch.arange(7.0)
    for scalars, expected in [("stack", [1.0, 4.0, 6.0]), ("mean", 3.0), ("sum", 10.0)]:
        output = DataParallel(Function(torch.mean), devices[:3], "cpu", scalars=scalars)(x)
        assert output.is_cpu and output.tolist() == pytest.approx(expected)
    assert DataParallel(Function(torch.mean), devices[:3])(x[:1]).shape == (1,)
    assert DataParallel(Function(torch.mean), devices[:1])(x).shape == ()
    with pytest.raises(ValueError, match="'stack', 'mean', 'sum' or a function"):
        DataParallel(Function(torch.mean), scalars="max")


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda x: {"centre": x.mean(0)}, r"output\['centre'\]: it differs"),
        (lambda x: [x, float(x.sum())], r"output\[1\]"),
        (lambda x: x if x[0, 0] else None, "its type differs"),
        (lambda x: {int(x[0, 0]): x}, "its keys"),
        (lambda x: x @ x.t(), "do not fit"),
    ],
)
def test_an_unclear_merge_names_the_output(devices, forward, words):
    with pytest.raises(ValueError, match=words):
        DataParallel(Function(forward), devices[:2])(torch.arange(35.0).view(7, 5))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 5, batch_first=True)

    def forward(self, x, lengths=None, labels=None):
        if lengths is None:
            return self.rnn(x)[0]
        assert lengths.is_cpu
        _, state = self.rnn(
            pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        )
        return nn.functional.cross_entropy(state[0], labels, reduction="none")


def test_what_must_stay_on_the_cpu(devices):
    model, x, lengths = Recurrent(), torch.randn(4, 6, 3), torch.tensor([2, 6, 1, 3])
    packed = pack_sequence(
        [row[:n] for row, n in zip(x, lengths, strict=True)], enforce_sorted=False
    )
    expected = model(x, lengths, lengths % 5), pad_packed_sequence(model(packed))
    wrapped = DataParallel(model.to(devices[0]), devices[:2])
    torch.testing.assert_close(
        (wrapped(x, lengths, lengths % 5), pad_packed_sequence(wrapped(packed))), expected, **NEAR
    )


def test_workers_carry_the_callers_state_and_drop_it(devices):
    kind, seen = devices[0].type, []

    def forward(x):
        dtype = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        state = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            dtype,
            torch.empty(0).device.type,
        )
        seen.append((state, torch.accelerator.current_stream(), threading.current_thread()))
        return x

    wrapped, stream = DataParallel(Function(forward), devices[:2]), torch.Stream(devices[1])
    x = torch.ones(2)
    with torch.inference_mode(), torch.autocast(kind, torch.bfloat16), stream, torch.device(kind):
        wrapped(x)
    wrapped(x)
    states, streams, threads = zip(*seen, strict=True)
    assert states == ((False, True, torch.bfloat16, kind),) * 2 + ((True, False, False, "cpu"),) * 2
    assert stream in streams[:2] and stream not in streams[2:]
    (worker,) = set(threads) - {threading.current_thread()}
    del wrapped
    gc.collect()
    worker.join(10)
    assert not worker.is_alive()


@pytest.mark.virtual
def test_a_step_has_no_race(emulated, devices):
    wrapped = DataParallel(nn.Linear(3, 2).to(devices[0]), devices[:3])
    wrapped(torch.ones(6, 3)).sum().backward()
    with check_streams():
        wrapped(torch.ones(6, 3)).sum().backward()
    assert_same(wrapped.bias.grad, torch.full((2,), 12.0))


def test_equal_seeds_are_made_different(devices, monkeypatch):
    generators = [torch.Generator().manual_seed(5) for _ in devices]
    monkeypatch.setattr(
        torch, "get_device_module", lambda _: types.SimpleNamespace(default_generators=generators)
    )
    workers.separate_generators([torch.device("cuda", index) for index in range(3)])
    seeds = [generator.initial_seed() for generator in generators[:4]]
    assert seeds[0] == seeds[3] == 5 and len(set(seeds[:3])) == 3


def test_inside_a_checkpoint_or_compile(devices):
    layer = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).to(devices[0])
    wrapped, x = DataParallel(layer, devices[:3]), torch.randn(6, 3).to(devices[0])
    expected = torch.autograd.grad(layer(x).sum(), layer.parameters())
    for output in (
        checkpoint(wrapped, x, use_reentrant=False),
        torch.compile(wrapped, backend="eager")(x),
    ):
        # Two of autograd's threads must not run one checkpoint again at the same time.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(output.sum(), layer.parameters())
        torch.testing.assert_close(gradients, expected)


class Refusal(Exception):
    def __init__(self, code, reason):
        super().__init__(code, reason)


@pytest.mark.parametrize(
    "error",
    [ValueError("bad row"), Refusal(3, "no"), StopIteration(), KeyboardInterrupt()],
    ids=repr,
)
def test_an_error_comes_back_and_the_next_call_works(devices, error):
    interrupt = isinstance(error, KeyboardInterrupt)

    def failing_forward(x):
        if x[0] == (0 if interrupt else 1):
            raise error
        time.sleep(0.05)
        return x

    wrapped = DataParallel(Function(failing_forward), devices[:3])
    with pytest.raises(type(error)) as caught:
        wrapped(torch.arange(3.0))
    text = "".join(traceback.format_exception(caught.value)) + str(getattr(error, "__notes__", ""))
    assert "failing_forward" in text and (interrupt or f"replica 1 on device {devices[1]}" in text)
    assert wrapped(torch.arange(3.0) + 5).tolist() == [5, 6, 7]


class Quantized(nn.Parameter):
    def to(self, *args, **kwargs):
        return self


@pytest.mark.virtual
def test_models_that_cannot_be_copied_are_refused_when_called(devices):
    mapped, quantized = split(tiny("Llama"), *devices[:2]), nn.Linear(2, 2).to(devices[0])
    quantized.weight = Quantized(quantized.weight.data)
    for model, words in [
        (mapped, "device map"),
        (quantized, "weight is quantized"),
        (nn.Linear(2, 2), "device_ids.0."),
        (nn.LazyLinear(2), "not initialised"),
    ]:
        wrapped = DataParallel(model, devices[:2])
        with pytest.raises(RuntimeError, match=words):
            wrapped(torch.ones(2, 2))
    assert DataParallel(mapped, devices[:1]).module.lm_head.weight.device == devices[1]


def test_copies_checkpoints_and_attributes(devices):
    wrapped, x = DataParallel(nn.Linear(3, 2).to(devices[0]), devices[:2]), torch.randn(4, 3)
    expected, stock = wrapped(x), nn.DataParallel(nn.Linear(3, 2), devices[:1])
    stock.load_state_dict(wrapped.state_dict())
    wrapped.load_state_dict(stock.state_dict())
    assert (
        isinstance(wrapped, nn.DataParallel)
        and wrapped.in_features == 3
        and not hasattr(wrapped, "absent")
    )
    for twin in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert_same(twin(x), expected)


def test_with_no_accelerator_it_passes_through():
    code = """
        import torch, pydevsync
        layer, x = torch.nn.Linear(2, 2), torch.ones(3, 2)
        for ids in ([0, 1], None, ["cpu", "cpu"]):
            output = pydevsync.DataParallel(layer, ids)(pydevsync.Split(x, 0))
            torch.testing.assert_close(output, layer(x))
    """
    done = run_python(code, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr


def test_batch_norm_and_other_writes_warn_once(devices):
    model = nn.Sequential(nn.BatchNorm1d(3), torch.ao.quantization.MinMaxObserver())
    wrapped = DataParallel(model.to(devices[0]), devices[:2])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            wrapped(torch.randn(8, 3))
    assert [str(w.message).split()[1:3] for w in seen] == [["batch", "norm"], ["the", "model"]]
    assert model[0].num_batches_tracked == 2


@pytest.mark.parametrize(
    ("layer", "scalars", "cause"),
    [
        (nn.Tanh, "mean", None),
        (nn.Tanh, "stack", "scalar"),
        (nn.Dropout, "mean", "random"),
        (lambda: nn.BatchNorm1d(3), "mean", "batch norm"),
        (lambda: nn.Softmax(0), "mean", "relates rows"),
    ],
)
def test_verify(devices, layer, scalars, cause):
    model = nn.Sequential(nn.Linear(3, 3), layer(), Function(lambda x: (x, x.square().mean()))).to(
        devices[0]
    )
    x = torch.randn(7, 3, requires_grad=True)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = DataParallel(model, devices[:2], scalars=scalars).verify(x)
    assert (
        report.ok
        if cause is None
        else cause in report.cause and "gradient of 0.weight" in str(report)
    )
    assert_same((model.state_dict(), torch.get_rng_state()), before)
    assert x.grad is None and not any(g is not None for g in gradients(model))


@pytest.mark.parametrize("name", ["Bert", "GPT2"])
def test_real_architectures_train_as_on_one_device(devices, name):
    def labels(labels, **_):
        return (labels[:, name == "GPT2" :] != -100).sum()

    reference, wrapped = (
        tiny(name),
        DataParallel(tiny(name).to(devices[0]), devices[:3], scalars=labels),
    )
    for step, rows in enumerate([7, 2, 6, 5]):
        outputs = [model(**batch(rows, step)) for model in (wrapped, reference)]
        for model, output in zip((wrapped, reference), outputs, strict=True):
            model.zero_grad()
            output.loss.backward()
            torch.optim.SGD(model.parameters(), 0.05).step()
        assert type(outputs[0]) is type(outputs[1])
        torch.testing.assert_close(
            outputs[0][:2], outputs[1][:2], rtol=1e-3, atol=1e-4, check_device=False
        )
    torch.testing.assert_close(gradients(wrapped), gradients(reference), rtol=1e-3, atol=1e-4)


def test_a_returned_cache_goes_on_as_on_one_device(devices):
    reference = tiny("Gemma2").eval()
    model = tiny("Gemma2").eval().to(devices[0])
    ids = batch(4)["input_ids"]
    cache = DataParallel(model, devices[:2])(ids[:, :-1]).past_key_values
    numbers = [value for layer in cache.layers for value in vars(layer).values()]
    assert not any(getattr(value, "shape", None) == (2,) for value in numbers)
    logits = model(ids[:, -1:].to(devices[0]), past_key_values=cache).logits
    torch.testing.assert_close(logits, reference(ids).logits[:, -1:], **NEAR)


def test_generate_and_the_sharded_loss(devices):
    reference, data = tiny("Llama").eval(), batch(5)
    wrapped = DataParallel(tiny("Llama").eval().to(devices[0]), devices[:3])
    ends = reference.generate(data["input_ids"], max_new_tokens=1)[:2, -1].tolist()
    options = {"max_new_tokens": 4, "eos_token_id": [*ends, 2, 2, 2]}
    assert_same(
        wrapped.call("generate", data["input_ids"], **options),
        reference.generate(data["input_ids"], **options),
    )

    wrapped.gather_outputs = False
    shards = [output.logits for output in wrapped(data["input_ids"])]
    assert [shard.device for shard in shards] == devices[:3]
    pydevsync.sharded_cross_entropy(
        shards, data["labels"], dim=0, class_dim=-1, shift=True
    ).backward()
    reference(**data).loss.backward()
    torch.testing.assert_close(gradients(wrapped), gradients(reference), **NEAR)


@pytest.mark.virtual
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Llama", "T5"])
def test_trainer_gets_the_losses_that_torchs_wrapper_gives(devices, tmp_path, name):
    def losses(wrapper):
        def prepare(trainer):
            trainer.args._n_gpu, trainer._train_batch_size = 3, 7
            trainer.model.to(devices[0])
            vars(trainer.args)["_setup_devices"] = devices[0]
            trainer.accelerator.device_placement = False
            trainer._wrap_model = lambda model, *_, **__: wrapper(model, devices[:3])

        return train(
            tiny(name, use_cache=False), tmp_path, prepare=prepare, per_device_train_batch_size=2
        )

    # torch's replicas run a patched model too.
    with stock_data_parallel():
        expected = losses(
            lambda model, ids: nn.DataParallel(pydevsync.patch_transformers(model), ids)
        )
    torch.testing.assert_close(losses(DataParallel), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("ragged", [False, True])
def test_samples_in_a_sequence(devices, kind, ragged):
    def forward(images, targets, factors):
        return torch.stack(
            [i.sum() * t["id"] * f for i, t, f in zip(images, targets, factors, strict=True)]
        )

    images = kind(torch.randn(3 + ragged * i, 4) for i in range(5))
    arguments = images, kind({"id": i} for i in range(5)), kind(range(5))
    torch.testing.assert_close(
        DataParallel(Function(forward), devices[:3])(*arguments), forward(*arguments), **NEAR
    )


def test_a_batch_in_another_dimension_of_equal_chunks_is_found_and_not_guessed(devices):
    x = torch.randn(4, 6)
    assert_same(DataParallel(Function(torch.t), devices[:2])(x), x.t())
    with pytest.raises(ValueError, match="may be in dimension 1"):
        DataParallel(Function(torch.t), devices[:2], check=False)(x)


def test_a_subclass_that_scatters_for_itself(devices):
    class Unbalanced(DataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            return [(x,) for x in pydevsync.scatter(inputs[0], device_ids, sizes=[1, 4])], [{}, {}]

    assert Unbalanced(Function(torch.mean), devices[:2], scalars="mean")(torch.arange(5.0)) == 2
