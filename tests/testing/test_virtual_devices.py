"""The devices of enable_virtual_devices refuse what CUDA refuses."""

import os

import pytest
import torch
import torch.nn.functional as F

from pydevsync.testing import enable_virtual_devices
from support.commands import run_python

pytestmark = pytest.mark.virtual
MIXED = "Expected all tensors to be on the same device"


def test_the_devices_are_torchs_accelerator():
    assert enable_virtual_devices(2) == [torch.device("virt:0"), torch.device("virt:1")]
    assert torch.accelerator.current_accelerator().type == "virt"
    assert torch.accelerator.device_count() == 16
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.zeros(1, device="virt:16")


@pytest.mark.parametrize("count", [0, 33, 2.0, True])
def test_a_bad_count(count):
    with pytest.raises(ValueError, match="from 1 to 32"):
        enable_virtual_devices(count)


def test_mixed_operands_are_refused_but_cpu_numbers_and_indices_are_not():
    x = torch.arange(4.0, device="virt:1")
    for other in ("cpu", "virt:0"):
        with pytest.raises(RuntimeError, match=MIXED):
            x + torch.ones(4, device=other)
    assert (torch.tensor(2.0) * x)[torch.tensor([3])].tolist() == [6.0]
    assert x.lerp(x * 3, torch.tensor(0.5)).tolist() == [0, 2, 4, 6]


def test_a_zero_dim_cpu_label_or_index_is_refused():
    x = torch.zeros(4, device="virt:1")
    with pytest.raises(RuntimeError, match=MIXED):
        F.cross_entropy(x, torch.tensor(1))
    with pytest.raises(RuntimeError, match=MIXED):
        x.index_select(0, torch.tensor(1))


def test_a_fill_value_may_be_anywhere():
    x = torch.zeros(2, device="virt:1")
    value = torch.tensor(3.0, device="virt:0")
    assert x.masked_fill(x == 0, value).tolist() == x.fill_(value).tolist() == [3, 3]


def test_an_operator_with_only_a_cpu_kernel_is_refused():
    library = torch.library.Library("cpu_only", "DEF")
    library.impl(library.define("twice(Tensor x) -> Tensor"), lambda x: x * 2, "CPU")
    with pytest.raises(NotImplementedError, match="cpu_only::twice"):
        torch.ops.cpu_only.twice(torch.ones(2, device="virt:0"))


def test_a_generator_must_be_of_the_device():
    with pytest.raises(RuntimeError, match="Expected a 'virt' device type for generator"):
        torch.randn(3, device="virt:0", generator=torch.Generator())
    drawn = [
        torch.randn(3, device=device, generator=torch.Generator(device).manual_seed(5)).tolist()
        for device in ("cpu", "virt:1")
    ]
    assert drawn[0] == drawn[1]


def test_an_event_belongs_to_one_device():
    event = torch.Event()
    event.record(torch.accelerator.current_stream(0))
    with pytest.raises(RuntimeError, match="does not match"):
        event.record(torch.accelerator.current_stream(1))


def test_out_arguments_are_resized_and_hidden_writes_land():
    x = torch.tensor([[1.0, 5.0], [3.0, 7.0]], device="virt:1")
    values = x.new_empty(0)
    indices = x.new_empty(0, dtype=torch.long)
    torch.max(x, 0, out=(values, indices))
    assert (values.tolist(), indices.tolist()) == ([3, 7], [1, 1])
    norm = torch.nn.BatchNorm1d(2, momentum=1.0).to("virt:1")
    norm(x)
    assert norm.running_mean.tolist() == [2, 6]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_use_after_fork_is_refused():
    x = torch.ones(2, device="virt:0")
    refused_status = 7
    child = os.fork()
    if child == 0:
        try:
            x + 1
        except RuntimeError as error:
            os._exit(refused_status if "forked subprocess" in str(error) else 1)
        os._exit(0)
    _, status = os.waitpid(child, 0)
    assert os.waitstatus_to_exitcode(status) == refused_status


def test_enabling_after_a_backward_pass_says_so_and_breaks_nothing():
    done = run_python("""
        import pytest, torch, pydevsync.testing
        x = torch.ones(1, requires_grad=True)
        x.sum().backward()
        with pytest.raises(RuntimeError, match="too late"):
            pydevsync.testing.enable_virtual_devices(2)
        x.sum().backward()
        assert x.grad == 2 and not hasattr(torch, "virt")
    """)
    assert done.returncode == 0, done.stderr


def test_a_visible_gpu_is_warned_of_once():
    done = run_python("""
        import warnings, torch, pydevsync.testing
        torch.cuda.device_count = lambda: 1
        warnings.simplefilter("always")
        for count in (1, 2):
            pydevsync.testing.enable_virtual_devices(count)
    """)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("<string>:6: DeviceWarning: enable_virtual_devices: a real GPU") == 1


def test_a_backward_pass_after_a_thread_that_has_used_fake_tensors():
    """It crashed on the CUDA build of torch 2.10."""
    program = """
        import threading, torch
        from torch._subclasses import FakeTensorMode
        from pydevsync.testing import enable_virtual_devices

        def use_fake_tensors():
            with FakeTensorMode():
                pass

        (device,) = enable_virtual_devices(1)
        thread = threading.Thread(target=use_fake_tensors)
        thread.start()
        thread.join()
        reusing_freed_memory = [torch.ones(3) for _ in range(1000)]
        torch.ones(2, device=device, requires_grad=True).sum().backward()
    """
    done = run_python(program)
    assert done.returncode == 0, done.stderr
