"""The recycling of large CPU gradients."""

import concurrent.futures
import io
import time
import weakref

import pytest
import torch
import torch.nn.functional as F

import pydevsync
from pydevsync._loss import buffers
from support.commands import run_python
from support.numerics import assert_near, exact, leaf

ROWS, CLASSES = 128, 4096
BYTES = ROWS * CLASSES * 4


@pytest.fixture(autouse=True)
def _empty_pool(monkeypatch):
    monkeypatch.setattr(buffers, "_pool", buffers._Pool())


def new_gradient(rows=ROWS, **options):
    """Return the gradient of a new loss, after checking it."""
    logits, target = leaf(rows, CLASSES), torch.randint(CLASSES, (rows,))
    target[::5] = -100
    (gradient,) = torch.autograd.grad(pydevsync.cross_entropy(logits, target, **options), logits)
    reference = exact(logits)
    F.cross_entropy(reference, target).backward()
    assert_near(gradient, reference.grad)
    return gradient


def watch(tensor):
    """Return a weak reference to a tensor's memory."""
    return weakref.ref(tensor.untyped_storage())


@pytest.mark.parametrize("options", [{}, {"inplace": True}], ids=["fast path", "pipeline"])
def test_a_dropped_gradient_lends_its_memory_to_the_next(options):
    first = watch(new_gradient(**options))
    assert first() is not None
    assert watch(new_gradient(**options))() is first()


def test_a_training_loop_takes_no_copy_and_one_buffer():
    logits, target = leaf(ROWS, CLASSES), torch.randint(CLASSES, (ROWS,))
    seen = []
    for _ in range(3):
        logits.grad = None
        pydevsync.cross_entropy(logits, target).backward()
        seen.append(watch(logits.grad))
    assert seen[0]() is seen[2]() is logits.grad.untyped_storage()


# Ways to keep a gradient's memory, each with the way to read its row 3 from what was kept.
KEEPERS = {
    "tensor": (lambda gradient: gradient, lambda kept: kept[3]),
    "view": (lambda gradient: gradient[3], lambda kept: kept),
    "numpy": (lambda gradient: gradient.numpy(), lambda kept: torch.from_numpy(kept[3])),
    "dlpack": (torch.utils.dlpack.to_dlpack, lambda kept: torch.from_dlpack(kept)[3]),
    "storage": (
        lambda gradient: gradient.untyped_storage(),
        lambda kept: torch.empty(0).set_(kept).view(ROWS, CLASSES)[3],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "read"), KEEPERS.values(), ids=KEEPERS)
def test_a_kept_gradient_is_not_written_again(keep, read):
    new_gradient()
    gradient = new_gradient()
    expected = gradient[3].clone()
    kept = keep(gradient)
    del gradient
    new_gradient()
    assert torch.equal(read(kept), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda gradient: gradient.resize_(2 * ROWS, CLASSES),
        lambda gradient: gradient.untyped_storage().resize_(0),
        torch.Tensor.share_memory_,
        torch.Tensor.numpy,
    ],
    ids=["grown", "freed", "shared", "numpy"],
)
def test_a_changed_storage_is_not_lent_again(change):
    new_gradient()
    change(new_gradient())
    gradient = new_gradient()
    assert not gradient.is_shared()
    assert gradient.untyped_storage().nbytes() == BYTES
    gradient.resize_(2 * ROWS, CLASSES)


def test_a_shorter_batch_reuses_the_buffer_and_saves_nothing_of_the_last():
    longer = watch(new_gradient())
    shorter = new_gradient(ROWS - 30)
    assert shorter.untyped_storage() is longer()

    file = io.BytesIO()
    torch.save(shorter, file)
    stored = torch.empty(0).set_(torch.load(io.BytesIO(file.getvalue())).untyped_storage())
    assert not stored[shorter.numel() :].any()


def test_growing_batches_leave_no_smaller_buffers_behind():
    seen = [watch(new_gradient(rows)) for rows in (ROWS, ROWS + 10, ROWS + 20)]
    assert [storage() is not None for storage in seen] == [False, False, True]


def test_what_is_held_is_bounded(monkeypatch):
    monkeypatch.setenv("PYDEVSYNC_RECYCLE_BYTES", str(2 * BYTES))
    gradients = [new_gradient() for _ in range(4)]
    seen = [watch(gradient) for gradient in gradients]
    del gradients
    assert sum(storage() is not None for storage in seen) == 2


def test_the_setting_turns_it_off(monkeypatch):
    held = watch(new_gradient())
    monkeypatch.setenv("PYDEVSYNC_RECYCLE_BYTES", "0")
    newer = watch(new_gradient())
    assert (held(), newer()) == (None, None)


@pytest.mark.parametrize("value", ["-1", "many"])
def test_a_bad_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("PYDEVSYNC_RECYCLE_BYTES", value)
    with pytest.raises(ValueError, match="PYDEVSYNC_RECYCLE_BYTES"):
        new_gradient()


@pytest.mark.slow
def test_unused_memory_goes_back(monkeypatch):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0.05)
    for _ in range(2):
        held = watch(new_gradient())
        deadline = time.monotonic() + 30
        while held() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        assert held() is None


@pytest.mark.slow
def test_threads_never_share_a_buffer():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: [new_gradient() for _ in range(3)][-1], range(8))
        assert len({gradient.data_ptr() for gradient in list(results)}) == 8


@pytest.mark.slow
def test_a_child_forked_while_the_pool_is_locked():
    done = run_python(
        """
        import os, signal, torch, pydevsync
        from pydevsync._loss import buffers

        torch.set_num_threads(1)
        logits, target = torch.randn(128, 4096, requires_grad=True), torch.arange(128)

        def gradient():
            return torch.autograd.grad(pydevsync.cross_entropy(logits, target), logits)[0]

        expected = gradient().clone()
        buffers._pool._lock.acquire()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if torch.equal(gradient(), expected) else 1)
        buffers._pool._lock.release()
        assert os.waitpid(child, 0)[1] == 0
        assert torch.equal(gradient(), expected)
        """
    )
    assert done.returncode == 0, done.stderr
