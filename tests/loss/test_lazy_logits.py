"""The logits of a fused head: a real tensor, which is built only when it is read."""

import copy
import gc
import io
import operator
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F

import pydevsync
from support.fused_heads import NEAR, assert_same_step, counting_products, own_loss, staying_fused
from support.models import VOCABULARY, batch, tiny

IDS, LABELS = batch().values()
# Importing transformers takes seconds.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:patch_transformers")]


def pair(name="Llama", dtype=torch.float32):
    """Return a model with a fused head, and an unpatched one with the same weights."""
    model, reference = tiny(name).to(dtype), tiny(name).to(dtype)
    return pydevsync.patch_transformers(model, fuse_head=True), reference


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def write_through_a_view(logits):
    logits[:, 1:3].mul_(3)
    return logits


def write_after_a_copy(logits):
    halved = logits / 2
    logits += torch.linspace(0, 1, VOCABULARY)
    return halved * logits


def suppress_a_class(logits):
    logits[..., 0] = -5.0
    return logits


def hook_the_gradient(logits):
    logits.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return logits


def change_shape_in_place(logits):
    logits.unsqueeze_(0)
    return logits[0]


FUSED_USES = {
    "isinstance": lambda logits: logits / 0.1 if isinstance(logits, torch.Tensor) else logits,
    "is_tensor": lambda logits: 3 * logits if torch.is_tensor(logits) else logits,
    "cap": lambda logits: -2 * torch.tanh(logits / 2),
    "bias": lambda logits: logits * 2 - torch.linspace(0, 1, VOCABULARY),
    "cast": lambda logits: logits.to("cpu", torch.float32, copy=True).contiguous().clone(),
    "shape": lambda logits: logits.flatten(0, 1)[None].view(logits.shape),
    "tokens": lambda logits: logits[torch.tensor([2, 0, 1])],
    "mask": lambda logits: logits[torch.ones(3, 6, dtype=torch.bool)].view(3, 6, -1),
}
BUILDING_USES = {
    "clamp": lambda logits: logits.clamp(max=1),
    "tanh": lambda logits: logits.tanh().tanh(),
    "mul": lambda logits: logits * torch.linspace(1, 2, VOCABULARY),
    "mul_": write_through_a_view,
    "add_": write_after_a_copy,
    "div_": lambda logits: operator.itruediv(logits, 2),
    "__setitem__": suppress_a_class,
    "register_hook": hook_the_gradient,
    "unsqueeze_": change_shape_in_place,
    "cat": lambda logits: torch.cat([logits[..., 5:], logits[..., :5]], -1),
    "add": lambda logits: logits + logits.detach(),
    "flatten": lambda logits: logits.flatten().view(3, 6, -1),
}
CUSTOM_FUNCTIONS = {"changes": Doubled.apply, "returns its input": Reversed.apply}


def hooked(use):
    """Return a ``pair`` in which the output of each head goes through ``use``."""
    models = pair()
    for model in models:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: use(logits))
    return models


@pytest.mark.parametrize("use", FUSED_USES.values(), ids=FUSED_USES)
def test_a_hook_that_a_loss_can_follow_stays_fused(use):
    model, reference = hooked(use)
    with staying_fused():
        assert_same_step(model(**batch()).loss, model, reference(**batch()).loss, reference)
    torch.testing.assert_close(model.eval()(**batch()).logits, reference(**batch()).logits)


@pytest.mark.parametrize("name", [*BUILDING_USES, *CUSTOM_FUNCTIONS])
def test_any_other_use_builds_the_logits_with_one_warning(name):
    model, reference = hooked((BUILDING_USES | CUSTOM_FUNCTIONS)[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            output = model(**batch())
            assert output.logits is None
            assert_same_step(output.loss, model, reference(**batch()).loss, reference)
    messages = [str(warning.message) for warning in caught]
    (message,) = [text for text in messages if "patch_transformers" in text]
    assert "builds its logits" in message
    assert name in CUSTOM_FUNCTIONS or message.endswith(f": {name}.")


def test_a_backward_hook_on_the_head_is_called():
    model, reference = pair()
    for each in (model, reference):
        each.lm_head.register_full_backward_hook(
            lambda module, grad_inputs, _: (2 * grad_inputs[0],)
        )
    with pytest.warns(pydevsync.DeviceWarning, match="backward hook"):
        loss = model(**batch()).loss
    assert_same_step(loss, model, reference(**batch()).loss, reference)


def test_logits_that_a_hook_keeps_can_be_read_after_the_step():
    kept = []
    model, reference = hooked(lambda logits: kept.append(logits.detach()))
    with staying_fused():
        model(**batch()).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    reference(**batch())
    assert torch.equal(*kept)


@pytest.mark.parametrize("name", ["Llama", "Gemma2", "Cohere", "Bert", "Bart", "T5"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_evaluation_gives_forwards_very_bits_when_read(name, dtype, mode):
    model, reference = (each.eval() for each in pair(name, dtype))
    with mode():
        with staying_fused():
            output = model(**batch())
            logits = output.logits.to("cpu").float().detach()
        expected = reference(**batch())
    torch.testing.assert_close(output.loss, expected.loss, rtol=1e-2, atol=0)
    assert torch.equal(logits, expected.logits.float())
    assert (output.logits.dtype, output.logits.stride()) == (dtype, expected.logits.stride())


def test_logits_of_autocast_are_read_outside_it():
    model, reference = pair("Gemma2")
    with torch.autocast("cpu"):
        logits, expected = model(IDS).logits, reference(IDS).logits
    with staying_fused():
        loss = own_loss(logits.float(), LABELS)
    torch.testing.assert_close(loss, own_loss(expected.float(), LABELS), rtol=1e-2, atol=0)
    assert torch.equal(logits, expected)


def saved_and_loaded(logits):
    file = io.BytesIO()
    torch.save(logits, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda logits: torch.from_numpy(logits.cpu().numpy()),
        lambda logits: torch.tensor(logits.tolist()),
        lambda logits: torch.from_dlpack(logits),
        lambda logits: torch.empty(3, 6, VOCABULARY).copy_(logits),
        lambda logits: torch.tensor([len(repr(logits)), logits[0, 0, 0].item()]),
        lambda logits: pydevsync.migrate({"logits": logits}, "cpu")["logits"] + 0.5,
        lambda logits: pydevsync.gather([logits, logits]),
        lambda logits: torch.compile(torch.sin, backend="aot_eager")(logits),
        lambda logits: logits.data.argmax(-1),
        saved_and_loaded,
        copy.deepcopy,
    ],
)
def test_every_way_to_read_a_tensor_works(read):
    model, reference = pair()
    with torch.no_grad():
        assert torch.equal(read(model(**batch()).logits), read(reference(**batch()).logits))


def chosen_log_probs(logits):
    return logits[:, :-1].log_softmax(-1).gather(2, IDS[:, 1:, None]).sum(1).sigmoid().sum()


def statistics(logits):
    fields = pydevsync.token_statistics(
        logits, LABELS, shift=True, temperature=0.7, fields=("log_prob", "entropy")
    )
    return (fields.log_prob * fields.entropy).mean()


LATE_LOSSES = {
    "torch's": lambda logits: own_loss(logits, LABELS),
    "smoothed": lambda logits: torch.nn.CrossEntropyLoss(label_smoothing=0.2)(
        logits.flatten(0, 1), LABELS.flatten()
    ),
    "soft targets": lambda logits: F.cross_entropy(logits[0], torch.eye(6, VOCABULARY)),
    "ours": lambda logits: pydevsync.cross_entropy(
        logits, LABELS, class_dim=-1, shift=True, logit_scale=-0.5, z_loss=0.01
    ),
    "log_softmax": chosen_log_probs,
    "its sum": lambda logits: F.log_softmax(logits, dim=2).sum(-1).mean(),
    "statistics": statistics,
}


@pytest.mark.parametrize("name", ["Llama", "Gemma2"])
@pytest.mark.parametrize("loss_of", LATE_LOSSES.values(), ids=LATE_LOSSES)
def test_a_loss_of_returned_logits_is_fused(name, loss_of):
    model, reference = pair(name)
    with staying_fused():
        loss = loss_of(model(IDS).logits)
        assert_same_step(loss, model, loss_of(reference(IDS).logits), reference)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda logits: F.cross_entropy(logits.transpose(1, 2), LABELS),
        lambda logits: own_loss(logits, LABELS) + logits.square().mean(),
        lambda logits: logits.log_softmax(1).gather(2, IDS[..., None]).mean(),
        lambda logits: Doubled.apply(logits.log_softmax(-1)).gather(2, IDS[..., None]).mean(),
        lambda logits: own_loss(Doubled.apply(logits), LABELS),
        lambda logits: pydevsync.sharded_cross_entropy(
            [logits[:1], logits[1:]], LABELS, dim=0, class_dim=-1
        ),
        lambda logits: pydevsync.all_reduce([logits, logits * 2])[1].square().mean(),
        lambda logits: pydevsync.divergence(logits, logits.flip(0)),
        lambda logits: pydevsync.divergence(logits.flip(0), logits),
        lambda logits: pydevsync.cross_entropy(logits[0], IDS[0], inplace=True) + logits.mean(),
    ],
)
def test_any_other_loss_of_returned_logits_is_right(loss_of):
    model, reference = pair("Gemma2")
    assert_same_step(loss_of(model(IDS).logits), model, loss_of(reference(IDS).logits), reference)


def test_a_write_to_logits_that_our_loss_has_saved_raises():
    model, _ = pair()
    logits = model(IDS).logits
    loss = pydevsync.divergence(logits, torch.zeros(logits.shape))
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_joined_logits_of_two_models_keep_their_own_heads():
    model, reference = pair()
    other, other_reference = copy.deepcopy(model), copy.deepcopy(reference)
    for each in (other, other_reference):
        each.lm_head.weight.data.mul_(2)
    labels = LABELS.repeat(2, 1)
    pieces = [model(IDS).logits, other(IDS).logits]
    loss = own_loss(pieces[0].join(pieces, 0, torch.device("cpu")), labels)
    expected = own_loss(torch.cat([reference(IDS).logits, other_reference(IDS).logits]), labels)
    assert_same_step(loss, other, expected, other_reference)


def test_logits_without_a_history_pass_no_gradient():
    model, _ = pair()
    logits = model(IDS).logits
    with torch.no_grad():
        copied = logits * 2
    with staying_fused():
        assert not own_loss(copied, LABELS).requires_grad
    assert not own_loss(logits.detach(), LABELS).requires_grad
    assert not own_loss(logits.detach_(), LABELS).requires_grad


def test_the_gradient_of_the_logits_can_be_retained():
    gradients = []
    for model in pair():
        logits = model(IDS).logits
        logits.retain_grad()
        own_loss(logits, LABELS).backward()
        gradients.append(logits.grad)
    torch.testing.assert_close(*gradients, **NEAR)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}], ids=str)
def test_held_logits_are_built_before_an_optimizer_steps(options):
    model, reference = pair()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1, **options)
    logits = model(IDS).logits
    own_loss(logits, LABELS).backward()
    optimizer.step()
    assert torch.equal(logits, reference(IDS).logits)


def test_logits_that_are_not_held_are_never_built():
    model, _ = pair("Gemma2")
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    gc.disable()
    try:
        with staying_fused():
            logits = model(IDS).logits
            value = weakref.ref(logits.value)
            loss = own_loss(logits, LABELS)
            del logits
            assert value() is None
            loss.backward()
            optimizer.step()
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "change",
    [
        lambda model, output: model.lm_head.weight.detach().mul_(2),
        lambda model, output: model.lm_head.weight.data[5, 3].add_(1e-6),
        lambda model, output: output.hidden_states[-1].data.zero_(),
        lambda model, output: model.lm_head.weight.untyped_storage().resize_(0),
    ],
    ids=["weight", "through data", "features", "freed"],
)
@pytest.mark.parametrize("use", [torch.sum, lambda logits: own_loss(logits, LABELS)])
def test_late_logits_never_come_from_changed_operands(change, use):
    model, _ = pair()
    output = model(IDS, output_hidden_states=True)
    change(model, output)
    with pytest.raises(RuntimeError, match=r"changed since the forward pass. Read them before"):
        use(output.logits)


def test_the_fix_that_the_error_names_works():
    model, reference = pair()
    logits = model(IDS).logits
    logits = logits.detach().clone()
    model.lm_head.weight.data.mul_(2)
    assert torch.equal(logits, reference(IDS).logits)


def test_a_model_that_has_been_cast_leaves_its_late_logits_alone():
    model, reference = pair()
    logits = model(IDS).logits
    model.bfloat16()
    expected = reference(IDS).logits
    torch.testing.assert_close(own_loss(logits, LABELS), own_loss(expected, LABELS))
    assert torch.equal(logits, expected)


def test_other_calls_get_plain_logits():
    model, _ = pair()
    with counting_products() as (fused, _), torch.no_grad():
        assert type(model(IDS).logits) is torch.Tensor
    assert not fused.calls
    assert type(pydevsync.patch_transformers(model).eval()(**batch()).logits) is torch.Tensor
