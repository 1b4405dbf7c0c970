"""One output of DataParallel can be differentiated by another, as on one device."""

import gc

import pytest
import torch
from torch import nn

import pydevsync
from support.models import batch, tiny


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.mapping = nn.Linear(4, 5)
        self.middle = nn.Linear(5, 6)
        self.synthesis = nn.Linear(6, 9)
        self.aside = nn.Linear(4, 2)

    def forward(self, noise):
        code = self.mapping(noise)
        hidden = self.middle(code).tanh()
        picture = self.synthesis(hidden).tanh() * code[:, :1]
        return {
            "loss": picture.square().mean(),
            "picture": picture,
            "hidden": hidden,
            "code": code,
            "aside": self.aside(noise),
        }


# Each of these uses the outputs, and returns the gradients that it has asked for.


def one_by_another(out):
    return torch.autograd.grad(out["picture"].square().sum(), out["code"])


def by_several(out):
    total = out["loss"] + out["hidden"].sin().sum() + out["code"].square().sum()
    return torch.autograd.grad(total, [out["code"], out["hidden"], out["picture"]])


def path_length_penalty(out):
    (slope,) = torch.autograd.grad(out["picture"].sum(), out["code"], create_graph=True)
    (slope.square().sum() + out["loss"]).backward()
    return slope


def twice_then_backward(out):
    slopes = [torch.autograd.grad(out["loss"], out["code"], retain_graph=True) for _ in range(2)]
    (out["loss"] + out["code"].sum()).backward()
    return slopes


def retained(out):
    out["code"].retain_grad()
    out["hidden"].retain_grad()
    (out["loss"] + out["hidden"].mean()).backward()
    return out["code"].grad, out["hidden"].grad


def through_a_hook(out):
    out["hidden"].register_hook(lambda gradient: gradient * 3)
    out["loss"].backward()
    return []


def unrelated(out):
    return torch.autograd.grad(out["loss"], out["aside"], allow_unused=True)


def changed_in_place(out):
    out["picture"].mul_(2).sum().backward()
    return []


USES = [
    one_by_another,
    by_several,
    path_length_penalty,
    twice_then_backward,
    retained,
    through_a_hook,
    unrelated,
    changed_in_place,
]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("use", USES)
def test_gradients_between_outputs_are_those_of_one_device(devices, use, aligned):
    noise = torch.randn(7, 4)
    reference = Generator().double()
    expected = use(reference(noise.double())), [p.grad for p in reference.parameters()]
    wrapped = pydevsync.DataParallel(Generator().to(devices[0]), devices[:3], scalars="mean")

    def step():
        wrapped.zero_grad()
        return use(wrapped(noise)), [p.grad for p in wrapped.parameters()]

    for _ in range(2):
        actual = pydevsync.auto_align()(step)() if aligned else step()
        torch.testing.assert_close(
            actual, expected, check_device=False, check_dtype=False, rtol=1e-4, atol=1e-5
        )


def test_one_call_asks_for_an_output_and_a_weight(devices):
    def gradients(model, noise):
        out = model(noise)
        total = out["picture"].square().sum() + out["code"].sin().sum()
        return torch.autograd.grad(
            total, iter([out["code"], out["hidden"], next(model.parameters())])
        )

    noise = torch.randn(7, 4)
    wrapped = pydevsync.DataParallel(Generator().to(devices[0]), devices[:3], scalars="mean")
    torch.testing.assert_close(
        gradients(wrapped, noise),
        gradients(Generator().double(), noise.double()),
        check_device=False,
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )


def test_a_loss_by_the_hidden_states_and_attentions_of_a_real_model(devices):
    def attributions(model):
        output = model(batch(5)["input_ids"], output_hidden_states=True, output_attentions=True)
        inner = [*output.hidden_states, *output.attentions]
        return torch.autograd.grad(output.logits.square().mean(), inner)

    expected = attributions(tiny("Llama", attn_implementation="eager").double())
    model = tiny("Llama", attn_implementation="eager").to(devices[0])
    actual = attributions(pydevsync.DataParallel(model, devices[:2]))
    torch.testing.assert_close(
        actual, expected, check_device=False, check_dtype=False, rtol=1e-3, atol=1e-5
    )


def test_an_ordinary_backward_pass_runs_the_model_once(devices, monkeypatch):
    wrapped = pydevsync.DataParallel(Generator().to(devices[0]), devices[:2], scalars="mean")
    output = wrapped(torch.randn(6, 4))
    monkeypatch.delattr(torch.autograd, "grad")
    output["loss"].backward()
    assert wrapped.module.mapping.weight.grad is not None


@pytest.mark.virtual
def test_a_penalty_leaves_no_memory_behind(devices):
    wrapped = pydevsync.DataParallel(Generator().to(devices[0]), devices[:2], scalars="mean")
    allocated_bytes = []
    gc.collect()
    gc.disable()
    try:
        for _ in range(16):
            output = wrapped(torch.randn(6, 4))
            torch.autograd.grad(output["picture"].square().sum(), output["code"], create_graph=True)
            del output
            allocated_bytes.append(torch.accelerator.memory_allocated(0))
    finally:
        gc.enable()
    # Autograd's thread may still hold the last graph when the caller resumes.
    assert min(allocated_bytes[8:]) <= max(allocated_bytes[:4])
