"""The fused head stays fused in Trainer, with PEFT, accelerate, DataParallel, DDP and FSDP."""

import functools
import pickle
import types
import warnings

import accelerate
import pytest
import torch
import transformers as hf

import pydevsync
from pydevsync.testing import traffic
from support import fused_head_ranks
from support.commands import RUN, finish
from support.fused_heads import (
    NEAR,
    assert_same_step,
    counting_products,
    own_loss,
    smoothed_loss,
    staying_fused,
    taking_our_loss,
)
from support.models import VOCABULARY, batch, gradients, split, tiny, train, with_lora

IDS, LABELS = batch().values()
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:patch_transformers")]


def fused(model):
    return pydevsync.patch_transformers(model, fuse_head=True)


def check_step(model, reference, device="cpu"):
    """Assert that a training step stays fused, and matches that of the reference."""
    with staying_fused():
        output = model(**pydevsync.migrate(batch(), device))
        assert output.logits is None
        assert_same_step(output.loss, model, reference(**batch()).loss, reference)


def evaluate(model, folder, compute_metrics=None, **arguments):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
    settings = {"use_cpu": True, "per_device_eval_batch_size": 2, "disable_tqdm": True} | arguments
    trainer = hf.Trainer(
        model,
        hf.TrainingArguments(folder, **settings),
        eval_dataset=rows,
        compute_metrics=compute_metrics,
    )
    return {
        key: value for key, value in trainer.evaluate().items() if key in ("eval_loss", "eval_sum")
    }


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainers_evaluation_of_the_loss(tmp_path, smoothing):
    with staying_fused():
        actual = evaluate(fused(tiny("Gemma2")), tmp_path, label_smoothing_factor=smoothing)
    expected = evaluate(tiny("Gemma2"), tmp_path, label_smoothing_factor=smoothing)
    torch.testing.assert_close(actual, expected, **NEAR)


def test_trainers_metrics_get_the_logits(tmp_path):
    def metrics(prediction):
        return {"sum": float(prediction.predictions.sum())}

    with taking_our_loss():
        actual = evaluate(fused(tiny("Llama")), tmp_path, metrics)
    torch.testing.assert_close(actual, evaluate(tiny("Llama"), tmp_path, metrics), **NEAR)


@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize("bf16", [False, True])
def test_trainers_label_smoothing(tmp_path, name, bf16):
    options = {"label_smoothing_factor": 0.1, "bf16": bf16}
    with staying_fused():
        actual = train(fused(tiny(name)), tmp_path, **options)
    tolerance = {"rtol": 0.03, "atol": 0} if bf16 else NEAR
    torch.testing.assert_close(actual, train(tiny(name), tmp_path, **options), **tolerance)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*lora_bias")
@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.3}, {"lora_bias": True}], ids=str)
@pytest.mark.parametrize("adapters", [1, 2])
def test_an_adapter_on_the_head_gets_its_gradients(name, options, adapters):
    peft = pytest.importorskip("peft")
    settings = {"init_lora_weights": True} | options

    def adapted():
        model = with_lora(tiny(name), target_modules=["lm_head", "q_proj"], **settings)
        if adapters == 2:
            second = peft.LoraConfig(r=3, init_lora_weights=False, target_modules=["lm_head"])
            model.add_adapter("second", second)
            model.base_model.set_adapter(["default", "second"])
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.2)
        return model.train()

    model, reference = fused(adapted()), adapted()
    with staying_fused():
        torch.manual_seed(5)
        loss = model(**batch()).loss
        torch.manual_seed(5)
        assert_same_step(loss, model, reference(**batch()).loss, reference)
    assert model.lm_head.lora_B.default.weight.grad.any()


def test_a_float32_adapter_on_a_bfloat16_head():
    model, reference = (
        with_lora(tiny("Llama").bfloat16(), target_modules=["lm_head"]) for _ in range(2)
    )
    with staying_fused():
        fused(model)(**batch()).loss.backward()
    reference(**batch()).loss.backward()
    torch.testing.assert_close(gradients(model), gradients(reference), rtol=0.05, atol=0.02)


def test_disabled_and_merged_adapters_are_decided_at_each_call():
    model, reference = (with_lora(tiny("Llama"), target_modules=["lm_head"]) for _ in range(2))
    fused(model)
    with staying_fused():
        with model.disable_adapter():
            torch.testing.assert_close(model(**batch()).loss, tiny("Llama")(**batch()).loss)
        model.merge_adapter()
        torch.testing.assert_close(model(**batch()).loss, reference(**batch()).loss)


def test_dora_on_the_head_builds_the_logits():
    options = {"target_modules": ["lm_head"], "use_dora": True}
    model, reference = (with_lora(tiny("Llama"), **options) for _ in range(2))
    with pytest.warns(pydevsync.DeviceWarning, match="builds its logits"):
        loss = fused(model)(**batch()).loss
    assert_same_step(loss, model, reference(**batch()).loss, reference)


class CastToFloat(torch.nn.Sequential):
    def forward(self, features):
        return super().forward(features).to(torch.float32)


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_head_inside_another_module(is_patched_first):
    model, reference = tiny("Llama"), tiny("Llama")
    if is_patched_first:
        fused(model)
    for each in (model, reference):
        torch.manual_seed(1)
        each.lm_head = CastToFloat(torch.nn.Linear(16, 128), torch.nn.Linear(128, VOCABULARY))
    check_step(model if is_patched_first else fused(model), reference)


@pytest.mark.parametrize("steps", ["PD", "DP", "DPR", "DPRD", "DPD", "PDRD", "DRPD", "PDD"])
def test_hooks_that_are_removed_and_added_again(devices, steps):
    """P patches, D dispatches, and R removes the hooks."""
    model = split(tiny("Llama"), None, None)
    device_map = {"model": str(devices[0]), "lm_head": str(devices[1])}
    for step in steps:
        if step == "P":
            fused(model)
        elif step == "D":
            accelerate.dispatch_model(model, device_map, force_hooks=True)
        else:
            accelerate.hooks.remove_hook_from_submodules(model)
    check_step(model, split(tiny("Llama"), None, None), devices[0])
    assert type(pydevsync.unpatch_transformers(model)) is hf.LlamaForCausalLM


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_mixed_precision_that_is_unwrapped(is_patched_first, monkeypatch):
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    if is_patched_first:
        model = accelerator.prepare(fused(tiny("Llama")))
    else:
        model = fused(accelerator.prepare(tiny("Llama")))
    with staying_fused():
        assert model.eval()(**batch()).logits.dtype == torch.float32
    check_step(accelerator.unwrap_model(model, keep_fp32_wrapper=False).train(), tiny("Llama"))


def test_accelerates_move_to_the_first_device_is_no_read(devices):
    model = fused(split(tiny("Llama"), *devices[:2]))
    reference = split(tiny("Llama"), None, None)
    with staying_fused():
        output = model(IDS.to(devices[0]))
        loss = smoothed_loss(output, LABELS)
        assert_same_step(loss, model, smoothed_loss(reference(IDS), LABELS), reference)
    assert output.logits.device == loss.device == devices[0]
    torch.testing.assert_close(output.logits.cpu(), reference(IDS).logits, **NEAR)


def test_install_repairs_the_uses_of_lazy_logits(devices):
    expected = tiny("Llama")(IDS).logits
    pydevsync.install(fuse_head=True)
    try:
        first, second = (tiny("Llama").to(device)(IDS).logits for device in devices[:2])
        with staying_fused():
            loss = torch.nn.functional.cross_entropy(second.flatten(0, 1), LABELS.flatten())
        difference = (2 * first - second).cpu()
        numbers = tiny("Llama").to(devices[0])(IDS).logits.detach().numpy()
    finally:
        pydevsync.uninstall()
    assert loss.device == devices[1]
    torch.testing.assert_close(difference, expected, **NEAR)
    torch.testing.assert_close(torch.tensor(numbers), expected, **NEAR)


def in_data_parallel(devices):
    model = fused(tiny("Gemma2").to(devices[0]))
    return pydevsync.DataParallel(model, devices[:2], scalars="mean"), tiny("Gemma2")


def in_a_pipeline(devices):
    model = fused(split(tiny("Gemma2"), *devices[:2]))
    return pydevsync.enable_pipeline(model, micro_batches=3), split(tiny("Gemma2"), None, None)


@pytest.mark.parametrize("build", [in_data_parallel, in_a_pipeline])
def test_merging_chunks_is_no_read(devices, build):
    model, reference = build(devices)
    ids = IDS.to(devices[0])
    # A first call is checked against the uncut one, which reads its logits.
    model(ids)
    for _ in range(2):
        with staying_fused():
            output = model(ids)
            loss = smoothed_loss(output, LABELS)
            assert_same_step(loss, model, smoothed_loss(reference(IDS), LABELS), reference)
    torch.testing.assert_close(output.logits.cpu(), reference(IDS).logits, **NEAR)
    loss = model(ids).logits.square().mean()
    assert_same_step(loss, model, reference(IDS).logits.square().mean(), reference)

    with torch.no_grad():
        model.eval()(ids, labels=ids)
        with staying_fused():
            logits = model(ids, labels=ids).logits
    torch.testing.assert_close(logits.cpu(), reference(IDS).logits, **NEAR)


@pytest.mark.parametrize("build", [in_data_parallel, in_a_pipeline])
def test_a_smoothed_evaluation_on_other_threads(devices, tmp_path, build):
    model, reference = build(devices)
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, label_smoothing_factor=0.1)
    trainer = hf.Trainer(reference, arguments)
    trainer._prepare_inputs = dict
    inputs = pydevsync.migrate(batch(), devices[0])
    with staying_fused():
        loss, _, _ = trainer.prediction_step(model.eval(), inputs, prediction_loss_only=True)
    torch.testing.assert_close(loss.cpu(), smoothed_loss(reference(IDS), LABELS), **NEAR)


@pytest.mark.virtual
@pytest.mark.parametrize("call", ["training", "loss only", "metrics", "own call"])
def test_only_trainers_steps_that_discard_the_logits_skip_their_copy(devices, tmp_path, call):
    model = pydevsync.patch_transformers(split(tiny("Llama"), *devices[:2]))
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, use_cpu=True))
    trainer._prepare_inputs = lambda inputs: inputs
    inputs = pydevsync.migrate(batch(), devices[0])
    work = {
        "training": lambda: trainer.compute_loss(model, inputs),
        "loss only": lambda: trainer.prediction_step(model, inputs, prediction_loss_only=True),
        "metrics": lambda: trainer.prediction_step(model, inputs, prediction_loss_only=False)[1],
        "own call": lambda: model(**inputs).logits,
    }[call]
    with taking_our_loss():
        work()
    with traffic() as counts:
        result = work()
    is_copied = counts.bytes >= IDS.numel() * VOCABULARY * 4
    assert is_copied == (call in ("metrics", "own call"))
    if is_copied:
        assert (type(result), result.device) == (torch.Tensor, devices[0])


@pytest.fixture(scope="module")
def rank_results():
    return pydevsync.launch(fused_head_ranks.run_checks, 2)


@pytest.mark.parametrize("name", fused_head_ranks.CHECKS)
def test_across_ranks(rank_results, name):
    assert [results[name] for results in rank_results] == [None, None]


def add_trls_head(model):
    """Do to a model's forward what trl.trainer.add_fused_lm_head does."""
    original = model.forward

    @functools.wraps(type(model).forward)
    def forward(self, *args, fused_lm_head=False, **kwargs):
        return "TRL's output" if fused_lm_head else original(*args, **kwargs)

    model.forward = types.MethodType(forward, model)


@pytest.mark.parametrize("steps", [(fused, add_trls_head), (add_trls_head, fused)])
def test_trls_head_is_left_in_charge_and_named_once(steps):
    model = tiny("Llama")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in steps:
            step(model)
        for _ in range(2):
            assert model(**batch(), fused_lm_head=True) == "TRL's output"
        check_step(model, tiny("Llama"))
    (message,) = [str(each.message) for each in caught if "patch_transformers" in str(each.message)]
    assert "TRL's own fused head, which is in charge" in message


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_adapter_under_torch_compile(fullgraph):
    model, reference = (with_lora(tiny("Gemma2"), target_modules=["lm_head"]) for _ in range(2))
    torch.compiler.reset()
    compiled = torch.compile(fused(model), backend="aot_eager", fullgraph=fullgraph)
    with staying_fused():
        loss = compiled(**batch(), use_cache=False).loss
        assert_same_step(loss, model, reference(**batch()).loss, reference)


def test_a_compiled_loss_with_arguments_by_position():
    def loss_function(logits, labels, **_):
        weight = torch.linspace(1, 2, VOCABULARY)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), weight)

    model, reference = fused(tiny("Llama")), tiny("Llama")
    model.loss_function = reference.loss_function = loss_function
    torch.compiler.reset()
    with staying_fused():
        loss = torch.compile(model, backend="aot_eager")(**batch(), use_cache=False).loss
        assert_same_step(loss, model, reference(**batch()).loss, reference)


@pytest.mark.parametrize("use", ["hook", "loss function"])
def test_a_use_that_cannot_be_fused_under_torch_compile(use):
    def loss_function(logits, labels, **_):
        halved = logits / 2
        logits *= 3
        return own_loss(halved + logits.clamp(max=1), labels)

    def double_if_tensor(module, args, output):
        return output * 2 if torch.is_tensor(output) else output

    model, reference = fused(tiny("Llama")), tiny("Llama")
    for each in (model, reference):
        if use == "hook":
            each.lm_head.register_forward_hook(double_if_tensor)
        else:
            each.loss_function = loss_function
    torch.compiler.reset()
    with taking_our_loss():
        loss = torch.compile(model, backend="aot_eager")(**batch(), use_cache=False).loss
    assert_same_step(loss, model, reference(**batch()).loss, reference)


@pytest.mark.filterwarnings("ignore:patch_transformers")
@pytest.mark.parametrize("part", ["whole", "after a break", "loss function"])
def test_returned_logits_under_torch_compile(part):
    model, reference = fused(tiny("Gemma2")).eval(), tiny("Gemma2")
    torch.compiler.reset()
    if part == "after a break":
        model.model.norm.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    if part == "loss function":
        model.loss_function = torch.compile(reference.loss_function, backend="aot_eager")
    else:
        model.compile(backend="aot_eager")
    with taking_our_loss():
        output = model(**batch(), use_cache=False)
    expected = reference(**batch())
    torch.testing.assert_close(output.logits, expected.logits, **NEAR)
    assert_same_step(output.loss, model, expected.loss, reference)


@pytest.fixture
def every_head_fused():
    pydevsync.install(align=False, data_parallel=False, ddp=False, fuse_head=True)
    yield
    pydevsync.uninstall()


def test_install_fuses_every_model_until_uninstall():
    earlier = tiny("Llama")
    expected = earlier(**batch())
    pydevsync.install(fuse_head=True)
    try:
        later = tiny("Llama")
        for model in (earlier, later):
            with staying_fused():
                output = model(**batch())
            torch.testing.assert_close(output[:2], expected[:2], **NEAR)
        assert type(later) is hf.LlamaForCausalLM
        assert b"pydevsync" not in pickle.dumps(later)
    finally:
        pydevsync.uninstall()
    assert type(later(**batch()).logits) is torch.Tensor


@pytest.mark.usefixtures("every_head_fused")
def test_an_unedited_loop_builds_no_logits_and_cannot_read_stale_ones():
    model = tiny("Gemma2")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with staying_fused():
        output = model(**batch())
        output.loss.backward()
        optimizer.step()
    with pytest.raises(RuntimeError, match="Read them before"):
        output.logits.argmax(-1)


@pytest.mark.usefixtures("every_head_fused")
def test_install_leaves_other_models_alone_and_names_trl():
    classifier = tiny("Bert", "ForSequenceClassification")
    with counting_products() as (products, _):
        assert type(classifier(IDS, labels=torch.tensor([0, 1, 0])).logits) is torch.Tensor
    assert not products.calls
    with pytest.warns(pydevsync.DeviceWarning, match="TRL's own fused head"):
        add_trls_head(tiny("Llama"))


def test_the_run_command_fuses_heads(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch, transformers as hf\n"
        "config = hf.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=50)\n"
        "ids = torch.arange(6)[None]\n"
        "output = hf.GPT2LMHeadModel(config)(ids, labels=ids)\n"
        "print(type(output.logits).__name__, tuple(output.logits.softmax(-1).shape))\n"
    )
    done = finish([*RUN, "--fuse-head", script])
    assert done.stdout == "LazyLogits (1, 6, 50)\n", done.stderr
