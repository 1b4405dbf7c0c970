"""A model keeps its loss and its gradients under patch_transformers, fused or not."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate import cpu_offload

import pydevsync
from pydevsync._integrations.transformers.label_count import start_count
from pydevsync.testing import check_streams
from support.commands import run_python
from support.fused_heads import NEAR, staying_fused, taking_our_loss
from support.models import VOCABULARY, batch, gradients, split, tiny, train, with_lora
from support.numerics import record_product_rows

both_ways = pytest.mark.parametrize("fuse", [False, True], ids=["loss", "fused"])


def uses_our_loss(loss):
    """Return whether the graph of a loss has our autograd node."""
    visited = set()
    to_visit = [loss.grad_fn]
    while to_visit:
        node = to_visit.pop()
        if node is not None and node not in visited:
            visited.add(node)
            to_visit += [next_node for next_node, _ in node.next_functions]
    return any(type(node).__name__ == "LossFunctionBackward" for node in visited)


def expecting_our_loss(fuse):
    return staying_fused() if fuse else taking_our_loss()


def assert_matches_reference(model, reference, fuse, device="cpu", **extras):
    output = model(**pydevsync.migrate(batch(), device), **extras)
    expected = reference(**batch(), **extras)
    assert uses_our_loss(output.loss)
    assert (output.logits is None) == fuse
    for loss in (output.loss, expected.loss):
        loss *= 0.37
        loss.backward()
    torch.testing.assert_close(output.loss.cpu(), expected.loss, **NEAR)
    torch.testing.assert_close(gradients(model), gradients(reference), **NEAR)


@pytest.fixture(autouse=True)
def _tiny_inputs_reach_the_kernels(monkeypatch):
    monkeypatch.setattr("pydevsync._loss.cross_entropy._TINY_ELEMENTS", -1)
    monkeypatch.setattr("pydevsync._loss.torch_loss.serves", lambda rows, options: False)


@both_ways
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("is_split", [False, True], ids=["one device", "split"])
@pytest.mark.parametrize("name", ["GPT2", "Llama", "Qwen2", "Gemma2", "T5"])
def test_loss_and_every_gradient(devices, name, is_split, lora, fuse):
    model, reference = tiny(name), tiny(name)
    if is_split:
        model, reference = split(model, *devices[:2]), split(reference, None, None)
    if lora:
        model, reference = with_lora(model), with_lora(reference)
    assert pydevsync.patch_transformers(model, fuse_head=fuse) is model
    assert_matches_reference(model, reference, fuse, devices[0] if is_split else "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Cohere", "Bert", "Bart"])
def test_a_scale_and_a_bias_are_honoured(name):
    model, reference = tiny(name), tiny(name)
    if name == "Bart":
        model.final_logits_bias += torch.linspace(0, 3, VOCABULARY)
        reference.final_logits_bias += torch.linspace(0, 3, VOCABULARY)
    assert_matches_reference(
        pydevsync.patch_transformers(model, fuse_head=True), reference, fuse=True
    )


@pytest.mark.slow
@both_ways
def test_a_token_count_checkpoints_and_a_trainable_copy_of_the_head(fuse):
    model, reference = (with_lora(tiny("Llama"), modules_to_save=["lm_head"]) for _ in range(2))
    model.gradient_checkpointing_enable()
    pydevsync.patch_transformers(model, fuse_head=fuse)
    assert_matches_reference(model, reference, fuse, num_items_in_batch=torch.tensor(5))


@pytest.mark.parametrize("name", ["Llama", "T5"])
@pytest.mark.parametrize(
    ("labels_on", "skip_ignored", "skips"),
    [
        ("cpu", None, True),
        ("cpu", False, False),
        ("accelerator", None, False),
        ("accelerator", True, True),
    ],
)
def test_ignored_tokens_stay_out_of_the_products(
    devices, monkeypatch, name, labels_on, skip_ignored, skips
):
    model, reference = tiny(name).to(devices[0]), tiny(name)
    pydevsync.patch_transformers(model, fuse_head=True, skip_ignored=skip_ignored)
    rows_in_products = record_product_rows(monkeypatch)
    inputs = batch()
    labels = inputs.pop("labels").clone()
    labels[:, :3] = -100
    if name == "T5":
        inputs["decoder_input_ids"] = inputs["input_ids"]

    given = labels if labels_on == "cpu" else labels.to(devices[0])
    loss = model(**pydevsync.migrate(inputs, devices[0]), labels=given).loss
    expected = reference(**inputs, labels=labels).loss
    loss.backward()
    expected.backward()

    assert sum(rows_in_products) == ((labels != -100).sum() if skips else labels.numel())
    torch.testing.assert_close(loss.cpu(), expected, **NEAR)
    torch.testing.assert_close(gradients(model), gradients(reference), **NEAR)


@pytest.mark.virtual
def test_the_count_of_labels_has_reached_the_host_before_it_is_read(devices):
    """Under the checker, a download holds no right value until the host has waited for it."""
    labels = torch.tensor([4, -100, 0, 7, -100], device=devices[0])
    with check_streams():
        count = start_count(labels, skip_ignored=True)
        assert count.upper_bound_for(labels, ignore_index=-100).item() == 3


@pytest.mark.parametrize("in_place", [False, True])
def test_labels_that_the_model_adds_are_not_skipped(devices, in_place):
    def filling_loss(logits, labels, **_):
        fill = labels.masked_fill_ if in_place else labels.masked_fill
        return F.cross_entropy(logits.view(-1, VOCABULARY), fill(labels < 0, 5).view(-1))

    model, reference = tiny("Llama").to(devices[0]), tiny("Llama")
    model.loss_function = reference.loss_function = filling_loss
    pydevsync.patch_transformers(model, fuse_head=True, skip_ignored=True)
    ids = batch()["input_ids"]
    labels = ids.masked_fill(ids % 2 == 0, -100)

    with staying_fused():
        loss = model(ids.to(devices[0]), labels=labels.to(devices[0])).loss

    torch.testing.assert_close(loss.cpu(), reference(ids, labels=labels).loss, **NEAR)


def test_an_offloaded_head():
    model = cpu_offload(tiny("Llama"), torch.device("cpu"))
    pydevsync.patch_transformers(model, fuse_head=True)
    with staying_fused():
        loss = model(**batch()).loss
    torch.testing.assert_close(loss, tiny("Llama")(**batch()).loss)


@both_ways
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_logits_are_not_copied_to_float32(fuse, autocast):
    saved = []

    def record(tensor):
        saved.append(tensor)
        return tensor

    model = tiny("Llama") if autocast else tiny("Llama").bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        expected = model(**batch()).loss
        pydevsync.patch_transformers(model, fuse_head=fuse)
        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            loss = model(**batch()).loss
    torch.testing.assert_close(loss, expected, rtol=5e-3, atol=0)
    logit_count = batch()["labels"].numel() * VOCABULARY
    dtypes_of_saved_logits = [tensor.dtype for tensor in saved if tensor.numel() == logit_count]
    assert dtypes_of_saved_logits == ([] if fuse else [torch.bfloat16])


@pytest.mark.filterwarnings("ignore:patch_transformers")
def test_evaluation_and_generation_get_logits():
    model = pydevsync.patch_transformers(tiny("GPT2"), fuse_head=True)
    reference = tiny("GPT2")
    ids = batch()["input_ids"]
    assert model(**batch(), return_dict=False)[1] is None
    assert model(ids).logits is not None
    with torch.no_grad():
        assert model(**batch()).logits is not None
    torch.testing.assert_close(model.eval()(**batch())[:2], reference.eval()(**batch())[:2])
    assert torch.equal(
        model.generate(ids, max_new_tokens=2), reference.generate(ids, max_new_tokens=2)
    )


@pytest.mark.slow
@both_ways
def test_trainer_gives_the_same_losses(tmp_path, fuse):
    model = pydevsync.patch_transformers(tiny("Llama"), fuse_head=fuse)
    with expecting_our_loss(fuse):
        losses = train(model, tmp_path)
    torch.testing.assert_close(losses, train(tiny("Llama"), tmp_path), **NEAR)


def test_saving_copying_and_unpatching(tmp_path, devices):
    model = tiny("Llama")
    stock = type(model)
    signature = inspect.signature(model.forward)
    pydevsync.patch_transformers(pydevsync.patch_transformers(model), fuse_head=True)
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_matches_reference(model_copy, stock.from_pretrained(tmp_path).train(), fuse=True)
    assert type(pydevsync.unpatch_transformers(model)) is stock

    split_first = pydevsync.patch_transformers(split(tiny("Llama"), *devices[:2]))
    patched_first = split(pydevsync.patch_transformers(tiny("Llama")), *devices[:2])
    for model in (split_first, patched_first):
        assert uses_our_loss(model(**batch()).loss)
        assert not uses_our_loss(pydevsync.unpatch_transformers(model)(**batch()).loss)


@pytest.mark.slow
@both_ways
def test_under_torch_compile(fuse):
    model = pydevsync.patch_transformers(tiny("Llama"), fuse_head=fuse)
    reference = tiny("Llama")
    torch.compiler.reset()
    with expecting_our_loss(fuse):
        torch.compile(model, backend="aot_eager")(**batch(), use_cache=False).loss.backward()
    reference(**batch(), use_cache=False).loss.backward()
    torch.testing.assert_close(gradients(model), gradients(reference), **NEAR)


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_patched_says_so():
    for model in (torch.nn.Linear(2, 2), tiny("Llama", "Model")):
        with pytest.raises(TypeError, match="patch_transformers"):
            pydevsync.patch_transformers(model)
    regression = tiny("Bert", "ForSequenceClassification", num_labels=1)
    with pytest.raises(RuntimeError, match="no linear layer"):
        pydevsync.patch_transformers(regression, fuse_head=True)
    with pytest.warns(RuntimeWarning, match="took no cross-entropy"):
        pydevsync.patch_transformers(regression)(batch()["input_ids"], labels=torch.ones(3))


@pytest.mark.slow
def test_transformers_is_optional():
    done = run_python("import sys, pydevsync; assert 'transformers' not in sys.modules")
    assert done.returncode == 0, done.stderr


def test_nothing_is_skipped_in_silence():
    class Derived(type(tiny("Llama"))):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    pair = torch.nn.ModuleDict({"teacher": tiny("Llama"), "student": Derived(tiny("Llama").config)})
    pydevsync.patch_transformers(pair, fuse_head=True)
    assert [model(**batch()).logits for model in pair.values()] == [None, None]
    with pytest.warns(RuntimeWarning, match="no labels in a training step"):
        pydevsync.patch_transformers(pair.student)(batch()["input_ids"])
