"""The token statistics and the divergences, with their operands on different devices."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import pydevsync
from pydevsync._loss import chunks, teacher, token_ops
from pydevsync.testing import check_streams, faulty_pair, traffic
from support.commands import run_python
from support.numerics import assert_near, backward_both, exact, leaf, relative_error
from support.post_training import (
    FIELDS,
    compare_statistics,
    exact_divergence,
    exact_linear,
    exact_statistics,
    labels_for,
)

CPU = torch.device("cpu")
virtual = pytest.mark.virtual


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(token_ops, "_TEACHER_PIECE_BYTES", 2000)
    monkeypatch.setattr(teacher, "_WEIGHT_PIECE_BYTES", 2000)
    monkeypatch.setattr(chunks, "_MOST_ROWS", 16)


def head(tokens, width, devices, dtype=torch.float32, classes=101):
    """Return features and a weight on two devices, and a bias if there is a third."""
    shapes = (tokens, width), (classes, width), (classes,)
    return [
        leaf(*shape, device=device, dtype=dtype, spread=0.5)
        for shape, device in zip(shapes, devices, strict=False)
    ]


def linear_divergence(student, teacher, **options):
    biases = {"linear_bias": student[2], "teacher_bias": teacher[2]} if len(student) > 2 else {}
    return pydevsync.linear_divergence(*student[:2], *teacher[:2], **biases, **options)


def compare_heads(student, teacher, *, output_device=None, **options):
    references = [exact(operand) for operand in student]
    loss = linear_divergence(student, teacher, output_device=output_device, **options)
    assert loss.device == (output_device or student[1].device)
    expected = exact_divergence(F.linear(*references), exact_linear(*teacher), **options)
    assert_near(loss, expected, slack=4, floor=1)
    backward_both(loss, expected)
    for operand, reference in zip(student, references, strict=True):
        assert operand.grad.device == operand.device
        assert relative_error(operand.grad, reference.grad) < 1e-5


@pytest.mark.parametrize("indices", list(itertools.product(range(3), repeat=2)), ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_logits_and_a_teacher_on_any_devices(devices, indices, reduction):
    own, other = ([CPU, *devices][index] for index in indices)
    logits, teacher = leaf(3, 7, 101, device=own), leaf(3, 7, 101, device=other)
    mask = (torch.rand(3, 7) < 0.7).to(devices[2])
    reference = exact(logits)
    options = {"beta": 0.5, "mask": mask, "reduction": reduction}
    loss = pydevsync.divergence(logits, teacher, **options)
    expected = exact_divergence(reference, teacher, **options)
    backward_both(loss, expected)
    assert loss.device == own
    assert_near(loss, expected)
    assert_near(logits.grad, reference.grad, slack=2)


def test_a_distant_teacher_serves_a_second_backward_pass(devices):
    logits, teacher = leaf(9, 101, device=devices[0]), leaf(9, 101, device=devices[1])
    reference = exact(logits)
    loss = pydevsync.divergence(logits, teacher)
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    (4 * exact_divergence(reference, teacher)).backward()
    assert_near(logits.grad, reference.grad, slack=2)


@pytest.mark.parametrize("tokens", [5, 50], ids=["logits travel", "weight travels"])
@pytest.mark.parametrize("seed", range(8))
def test_every_operand_of_two_heads_on_any_device(devices, tokens, seed):
    torch.manual_seed(seed)

    def any_devices(count):
        return [[CPU, *devices][index] for index in torch.randint(4, (count,))]

    student_devices = any_devices(3)
    teacher_devices = any_devices(3)
    mask_device, output_device, normalizer_device = any_devices(3)
    mask = torch.rand(tokens) < 0.7
    mask[-1] = True
    if seed % 2 == 1:
        options = {"reduction": "none"}
    else:
        options = {"normalizer": torch.tensor(3).to(normalizer_device)}
    compare_heads(
        head(tokens, 6, student_devices),
        head(tokens, 12, teacher_devices),
        mask=mask.to(mask_device),
        output_device=output_device,
        **options,
    )


def test_token_statistics_with_every_operand_elsewhere(devices):
    operands = head(20, 6, devices[:3])
    references = [exact(operand) for operand in operands]
    labels = labels_for((20,), 101).to(devices[3])
    statistics = pydevsync.linear_token_statistics(
        *operands[:2], labels, linear_bias=operands[2], fields=FIELDS, output_device=CPU
    )
    assert {value.device for value in statistics} == {CPU}
    compare_statistics(statistics, exact_statistics(F.linear(*references), labels), FIELDS, slack=2)
    for operand, reference in zip(operands, references, strict=True):
        assert relative_error(operand.grad, reference.grad) < 1e-5


def traffic_of(loss_of):
    """Return the traffic of a forward and a backward pass, in which the host must not wait."""
    loss_of()  # a pair of devices is probed at its first use
    with traffic() as counts:
        loss_of().sum().backward()
    assert counts.host_waits == 0
    return counts


@virtual
def test_only_the_labels_travel_to_the_logits(devices):
    logits = leaf(20, 101, device=devices[0])
    labels = torch.randint(101, (20,)).to(devices[1])
    counts = traffic_of(lambda: pydevsync.token_statistics(logits, labels).log_prob)
    assert counts.bytes == labels.nbytes


@virtual
def test_a_teachers_logits_travel_once_and_in_pieces(devices):
    logits = leaf(36, 101, device=devices[0])
    teacher = leaf(36, 101, device=devices[1], dtype=torch.bfloat16)
    counts = traffic_of(lambda: pydevsync.divergence(logits, teacher))
    assert (counts.bytes, counts.copies) == (teacher.nbytes, 4)


@virtual
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [10, 30, 200])
def test_the_smaller_of_a_teachers_weight_and_logits_travels(devices, tokens, dtype):
    student = head(tokens, 6, [devices[0]] * 2, dtype, classes=1000)
    teacher = head(tokens, 40, [devices[1]] * 2, dtype, classes=1000)
    counts = traffic_of(lambda: linear_divergence(student, teacher))
    assert counts.bytes == min(tokens * 1000 * 4, teacher[0].nbytes + teacher[1].nbytes)
    assert counts.copies > 1


@virtual
@pytest.mark.parametrize("tokens", [20, 80], ids=["logits travel", "weight travels"])
def test_the_streams_are_ordered_and_a_faulty_link_is_avoided(devices, emulated, unprobed, tokens):
    student, teacher = head(tokens, 6, [devices[0]] * 3), head(tokens, 40, [devices[1]] * 3)
    warns = pytest.warns(pydevsync.DeviceWarning)
    with faulty_pair(devices[1], devices[0], "zeros"), check_streams(), warns:
        compare_heads(student, teacher)


@virtual
def test_a_teachers_logits_avoid_a_faulty_link(devices, unprobed):
    logits, teacher = leaf(9, 101, device=devices[0]), leaf(9, 101, device=devices[1])
    with faulty_pair(devices[1], devices[0], "zeros"), pytest.warns(pydevsync.DeviceWarning):
        loss = pydevsync.divergence(logits, teacher)
    assert_near(loss, exact_divergence(exact(logits), teacher))


@virtual
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_no_device_holds_one_float32_copy_of_the_logits(kernels):
    code = """
        import torch, pydevsync
        from pydevsync.testing import enable_virtual_devices
        devices = enable_virtual_devices(2)
        tokens, classes = 16_384, 32_000
        def head(device):
            shapes = (tokens, 8), (classes, 8)
            return [torch.randn(shape).bfloat16().to(device).requires_grad_() for shape in shapes]
        student, teacher = map(head, devices)
        # Two chunks reach the peak, and the mask spares the work of the others.
        counted = torch.arange(tokens) < 4100
        labels = torch.where(counted, 7, -100)
        pydevsync.linear_divergence(*student, *teacher, beta=0.5, mask=counted).backward()
        pydevsync.linear_token_statistics(*student, labels).log_prob.sum().backward()
        peak = max(map(torch.accelerator.max_memory_allocated, devices))
        print(peak / (tokens * classes * 4))
    """
    done = run_python(code, PYDEVSYNC_KERNELS=kernels)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 0.6
