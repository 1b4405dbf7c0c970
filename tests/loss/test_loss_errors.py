"""Bad input to cross_entropy."""

import math

import pytest
import torch

import pydevsync
from support.numerics import leaf

LABELS = torch.zeros(4, dtype=torch.long)


@pytest.mark.parametrize("label", [50, -1, 2**32 + 1, 2**63 - 1, -(2**63)])
def test_a_bad_label_is_named_on_the_cpu_and_gives_nan_on_a_device(backend, label):
    logits, target = leaf(2, 50, 3, device=backend.device), torch.ones(2, 3, dtype=torch.long)
    target[1, 2] = label
    for shift in (False, True):
        with pytest.raises(IndexError, match=rf"target\[1, 2\] is {label}, .* 0 to 49"):
            pydevsync.cross_entropy(logits, target, shift=shift)
    if backend.device.type != "cpu":
        loss = pydevsync.cross_entropy(logits, target.to(backend.device), torch.rand(50))
        loss.backward()
        assert loss.isnan() and logits.grad[1, :, 2].isnan().all()


def test_a_bad_label_on_a_device_is_named_when_the_logits_are_on_the_cpu(devices):
    with pytest.raises(IndexError, match=r"target\[2\] is 5"):
        pydevsync.cross_entropy(leaf(3, 5), torch.tensor([0, 1, 5]).to(devices[0]))


def test_a_bad_label_among_tiny_inputs_and_under_vmap():
    target = torch.tensor([[0, 1], [2, 7], [1, 1]])
    with pytest.raises(IndexError, match=r"target\[1\] is 7"):
        pydevsync.cross_entropy(leaf(2, 5), target[1])
    with pytest.raises(IndexError, match=r"target\[1, 1\] is 7"):
        torch.func.vmap(lambda x, y: pydevsync.cross_entropy(x, y, z_loss=0.1))(
            leaf(3, 2, 5), target
        )


def test_a_label_that_shift_drops_is_not_checked():
    assert pydevsync.cross_entropy(leaf(2, 5), torch.tensor([99, 1]), shift=True).isfinite()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"input": torch.zeros(2, 4, 9), "target": LABELS.expand(2, 4)},
            ValueError,
            "class_dim=-1",
        ),
        ({"input": torch.zeros(())}, ValueError, "no such dimension"),
        ({"input": torch.zeros(4, 5).long()}, TypeError, "input is int64"),
        ({"input": [[0.0]]}, TypeError, "input is a list"),
        ({"input": torch.zeros(4, 5).to_sparse()}, TypeError, "sparse"),
        ({"input": torch.zeros(5), "target": LABELS[0], "shift": True}, ValueError, "a sequence"),
        ({"target": LABELS[:3]}, ValueError, r"int64 \(3,\) on cpu.* labels of shape \(4,\)"),
        ({"target": LABELS[:, None]}, ValueError, r"labels of shape \(4,\)"),
        ({"target": LABELS.int()}, TypeError, r"target\.long\(\)"),
        ({"target": LABELS.float()}, TypeError, r"target\.long\(\)"),
        ({"target": torch.zeros(4, 5).long()}, ValueError, "floating dtype"),
        ({"target": torch.zeros(4, 5), "ignore_index": 0}, ValueError, "cannot be ignored"),
        ({"weight": torch.ones(4)}, ValueError, r"one value for each class, \(5,\)"),
        ({"weight": torch.ones(5).double()}, TypeError, r"weight\.to\(torch\.float32\)"),
        ({"reduction": "avg"}, ValueError, "reduction is 'avg'"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"label_smoothing": -0.1}, ValueError, "label_smoothing is -0.1"),
        ({"label_smoothing": math.nan}, ValueError, "label_smoothing is nan"),
        ({"ignore_index": None}, ValueError, "ignore_index is None"),
        ({"class_dim": 2}, ValueError, "class_dim is 2"),
        ({"shift": 2}, ValueError, "shift is 2"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
        ({"z_loss": -1.0}, ValueError, "z_loss is -1.0"),
        ({"logit_scale": math.inf}, ValueError, "logit_scale is inf"),
        ({"logit_scale": torch.ones(())}, ValueError, "multiply the logits"),
        ({"normalizer": 3, "reduction": "sum"}, ValueError, "when a normalizer is given"),
        ({"normalizer": torch.ones(2)}, ValueError, r"normalizer is float32 \(2,\)"),
        ({"output_dtype": torch.int32}, ValueError, "output_dtype is torch.int32"),
        ({"output_device": "gpu"}, ValueError, "output_device is 'gpu'.* This process has: cpu"),
        # Without the virtual devices, an index names no type of device either.
        pytest.param({"output_device": 99}, ValueError, "no such device", marks=pytest.mark.slow),
        ({"output_device": 256}, ValueError, "output_device is 256"),
        ({"output_device": "meta"}, ValueError, "output_device is 'meta'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"^cross_entropy: .*{message}"):
        pydevsync.cross_entropy(**{"input": torch.zeros(4, 5), "target": LABELS, **change})


@pytest.mark.parametrize("name", ["input", "target", "weight", "normalizer"])
def test_a_meta_operand_among_real_ones(name):
    operands = {"input": leaf(4, 5), "target": LABELS, "weight": torch.ones(5)}
    operands[name] = operands.get(name, torch.ones(())).to("meta")
    with pytest.raises(pydevsync.DeviceMismatch, match=f"{name} is on the meta device"):
        pydevsync.cross_entropy(**operands)


def test_meta_and_fake_operands_give_shapes():
    logits = leaf(4, 5, device="meta", dtype=torch.bfloat16)
    loss = pydevsync.cross_entropy(logits, LABELS.to("meta"), reduction="none")
    loss.sum().backward()
    assert loss.is_meta
    assert loss.shape == (4,)
    assert loss.dtype == logits.dtype
    assert logits.grad.shape == (4, 5)
    with torch._subclasses.FakeTensorMode():
        assert pydevsync.cross_entropy(leaf(4, 5), torch.zeros(4).long()).shape == ()


def test_logits_whose_memory_was_freed():
    logits = torch.randn(400, 500)
    logits.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory behind it"):
        pydevsync.cross_entropy(logits, torch.zeros(400).long())
