"""Every language model of transformers keeps its results: in DataParallel, a pipeline, or fused.

It runs only with --architectures. One that cannot be built tiny, or run on one device, is skipped.
"""

import copy
import warnings

import pytest
import torch
from accelerate import dispatch_model

import pydevsync
from pydevsync import _tree
from support.architectures import FAMILIES, CannotBuild, tiny_architecture
from support.fused_heads import counting_products

pytestmark = [
    pytest.mark.architectures,
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore",
        "error:DataParallel",
        # These attributes carry a batch's state to the next decoding step, so the write is lost.
        r"ignore:DataParallel. the model writes \S+\.(rope_deltas|conv1d_state)",
    ),
]
CASES = [(family, name, "text") for family, names in FAMILIES.items() for name in names]
CASES += [("image_text", name, "images") for name in FAMILIES["image_text"]]


def build_or_skip(family, model_type, inputs):
    try:
        return tiny_architecture(family, model_type, with_images=inputs == "images")
    except CannotBuild as error:
        pytest.skip(f"cannot be built tiny: {error}")


def messages_with(words, caught):
    return [str(warning.message) for warning in caught if words in str(warning.message)]


def step(model, batch):
    """Return the tensors of the output by their paths, and the gradients of the weights."""
    model.zero_grad()
    output = model(**batch, output_hidden_states=True, output_attentions=True)
    output.logits.float().sin().mean().backward()
    leaves, shape = _tree.flatten(output, "test", "output")
    tensors = {
        _tree.path_of(shape, index): leaf.detach().cpu()
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, torch.Tensor)
    }
    gradients = [None if p.grad is None else p.grad.cpu() for p in model.parameters()]
    return tensors, gradients


@pytest.mark.parametrize(("family", "model_type", "inputs"), CASES)
def test_an_architecture_matches_one_device(devices, family, model_type, inputs):
    model, make_batch = build_or_skip(family, model_type, inputs)
    # Equal chunks, and then unequal ones.
    batches = [pydevsync.migrate(make_batch(rows), devices[0]) for rows in (6, 5)]
    try:
        reference = copy.deepcopy(model).to(devices[0])
        expected = [step(reference, batch) for batch in batches]
    except Exception as error:
        pytest.skip(f"does not run on one device: {error!r:.200}")

    wrapped = pydevsync.DataParallel(model.to(devices[0]), devices[:2])
    for batch, on_one_device in zip(batches, expected, strict=True):
        torch.testing.assert_close(
            step(wrapped, batch), on_one_device, rtol=1e-3, atol=1e-4, equal_nan=True
        )


def dispatch_in_blocks(model, devices):
    """Spread each stack of layers over the devices, and put the rest on the first."""
    names = list(map(str, devices))

    def device_map_of(module, path):
        if isinstance(module, torch.nn.ModuleList):
            count = len(module)
            return {f"{path}{i}": names[i * len(names) // count] for i in range(count)}
        if not any(isinstance(inner, torch.nn.ModuleList) for inner in module.modules()):
            return {path.rstrip("."): names[0]}
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        device_map = {path + name: names[0] for name, _ in own}
        for name, child in module.named_children():
            device_map |= device_map_of(child, f"{path}{name}.")
        return device_map

    return dispatch_model(model, device_map_of(model, ""), main_device=names[0], force_hooks=True)


@pytest.mark.parametrize(("family", "model_type", "inputs"), CASES)
def test_an_architecture_matches_its_uncut_self(devices, family, model_type, inputs):
    model, make_batch = build_or_skip(family, model_type, inputs)
    batches = [pydevsync.migrate(make_batch(rows), devices[0]) for rows in (6, 5)]
    with pydevsync.auto_align():
        try:
            model = dispatch_in_blocks(model, devices[:2])
            expected = [step(model, batch) for batch in batches]
        except Exception as error:
            pytest.skip(f"does not run with a device map: {error!r:.200}")
        pydevsync.enable_pipeline(model, micro_batches=3)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", pydevsync.DeviceWarning)
            actual = [step(model, batch) for batch in batches]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    reasons = messages_with("runs uncut", seen)
    if reasons:
        pytest.xfail(reasons[0][:200])


def loss_step(model, batch):
    """Return the loss, the logits and the gradients of a training step with labels."""
    model.zero_grad()
    torch.manual_seed(0)
    labels = batch["input_ids"].masked_fill(batch["input_ids"] % 3 == 0, -100)
    output = model(**batch, labels=labels)
    output.loss.backward()
    return output.loss, output.logits, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize(("family", "model_type", "inputs"), CASES)
def test_an_architecture_matches_its_unfused_self(family, model_type, inputs):
    model, make_batch = build_or_skip(family, model_type, inputs)
    batch = make_batch(3)
    try:
        expected = loss_step(copy.deepcopy(model).train(), batch)
    except Exception as error:
        pytest.skip(f"takes no such labels: {error!r:.200}")
    pydevsync.install(align=False, missing_devices=False, fuse_head=True)
    try:
        with warnings.catch_warnings(record=True) as seen, counting_products() as (fused, built):
            warnings.simplefilter("always", pydevsync.DeviceWarning)
            actual = loss_step(model.train(), batch)
    finally:
        pydevsync.uninstall()
    was_fused = fused.calls and not built.calls
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    if not was_fused:
        reasons = messages_with("builds its logits", seen)
        pytest.xfail(reasons[0] if reasons else "it has no linear head")
