"""Stream order, faulty peers and the CUDA routes, on the model behind the virtual devices."""

import itertools
import multiprocessing
import warnings
from unittest import mock

import pytest
import torch

import pydevsync
from pydevsync._backends.reference import REFERENCE
from pydevsync._transport import health, links
from pydevsync._transport.streams import on_streams
from pydevsync.testing import check_streams, faulty_pair, traffic
from support import emulator
from support.commands import run_python
from support.fixtures import using
from support.numerics import assert_same, leaf

pytestmark = pytest.mark.usefixtures("unprobed", "small_pieces")

# Each takes a tensor on each of several devices, and returns a list of results.
WORK = {
    "packed": lambda inputs: pydevsync.migrate([inputs[0][:9], inputs[0][9:20]], inputs[1].device),
    "large": lambda inputs: [pydevsync.migrate(inputs[0], inputs[1].device)],
    "download": lambda inputs: pydevsync.migrate(
        [inputs[0][:9], inputs[0][9:20]], "cpu", non_blocking=True
    ),
    "small all_reduce": lambda inputs: pydevsync.all_reduce([tensor[:9] for tensor in inputs]),
    "all_reduce": pydevsync.all_reduce,
    "all_to_all": pydevsync.all_to_all,
    "reduce_scatter": pydevsync.reduce_scatter,
}
SETTINGS = {"direct": {}, "staged": {"PYDEVSYNC_P2P": "0"}, "peer": {"PYDEVSYNC_PEER_KERNELS": "1"}}


def run_checked(work, devices, *, side_streams=False, drop_wait=-1):
    """Check ``work`` for races and against the CPU, and return its traffic.

    Inputs are written just before the call and just after it, when the outputs are read too.
    """
    values = torch.arange(1300.0)
    expected = work([values * (i + 1) for i in range(len(devices))])
    streams = [torch.Stream(device) for device in devices] if side_streams else []
    with on_streams(streams):
        inputs = [values.to(device) for device in devices]
        with check_streams(drop_wait=drop_wait):
            for i, tensor in enumerate(inputs):
                tensor.mul_(i + 1)
            with traffic() as counts:
                results = work(inputs)
            for tensor in inputs:
                tensor.zero_()
            results = [result + 0 for result in results]
        assert_same(results, expected)
    return counts


@pytest.fixture(params=SETTINGS)
def setting(request, monkeypatch):
    for name, value in SETTINGS[request.param].items():
        monkeypatch.setenv(name, value)
    return request.param


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("backend", ["emulated", "reference"])
@pytest.mark.virtual
def test_nothing_races_and_the_host_does_not_wait(devices, setting, name, backend):
    with using(emulator.backend() if backend == "emulated" else REFERENCE, devices):
        run_checked(WORK[name], devices[:3])
        counts = run_checked(WORK[name], devices[:3], side_streams=True)
    assert counts.host_waits == (1 if name == "download" else 0)
    if setting == "staged":
        assert counts.direct_copies == 0


@pytest.mark.parametrize(
    ("setting", "name", "waits"),
    [
        ("direct", "packed", 2),
        ("direct", "large", 2),
        ("staged", "packed", 1),
        ("staged", "large", 9),
        ("peer", "small all_reduce", 4),
    ],
    indirect=["setting"],
)
@pytest.mark.virtual
def test_deleting_any_one_wait_is_caught(emulated, devices, setting, name, waits):
    run_checked(WORK[name], devices[:3])
    assert run_checked(WORK[name], devices[:3]).waits == waits
    for wait in range(waits):
        with pytest.raises(AssertionError, match="check_streams"):
            run_checked(WORK[name], devices[:3], drop_wait=wait)


@pytest.mark.virtual
def test_uploads_back_to_back_do_not_share_a_buffer(emulated, devices):
    source = torch.zeros(5).pin_memory()
    with check_streams(), traffic() as counts:
        results = [pydevsync.migrate(source.add_(1), devices[0]) for _ in range(3)]
    assert counts.host_waits == 0
    assert [result[0].item() for result in results] == [1, 2, 3]


@pytest.mark.parametrize("name", ["all_reduce", "all_to_all", "all_gather", "gather", "reduce"])
@pytest.mark.virtual
def test_backward_after_a_forward_on_side_streams(emulated, devices, name):
    def step(devices):
        with on_streams([torch.Stream(device) for device in devices if device.type != "cpu"]):
            inputs = [torch.arange(6.0).to(device).requires_grad_() for device in devices]
            results = getattr(pydevsync, name)([tensor * tensor for tensor in inputs])
            if name in ("gather", "reduce"):
                results = [results]
            losses = [result.square().sum() for result in results]
            return [gradient.cpu() for gradient in torch.autograd.grad(losses, inputs)]

    step(devices[:3])
    with check_streams():
        gradients = step(devices[:3])
    assert_same(gradients, step([torch.device("cpu")] * 3))


@pytest.mark.parametrize("fault", ["zeros", "garbage", "first time"])
@pytest.mark.parametrize("direction", [(0, 1), (1, 0)])
@pytest.mark.parametrize("setting", ["direct", "peer"], indirect=True)
@pytest.mark.virtual
def test_a_bad_pair_warns_once_and_gives_right_results(
    emulated, devices, setting, fault, direction
):
    source, target = (devices[index] for index in direction)
    with (
        faulty_pair(source, target, fault),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        for work in WORK.values():
            run_checked(work, devices[:3])
    (warning,) = seen
    assert str(warning.message).startswith(f"pydevsync: copies from {source} to {target} ")


@pytest.mark.filterwarnings("ignore:pydevsync")
@pytest.mark.parametrize("direction", [(0, 1), (1, 0)])
@pytest.mark.virtual
def test_the_loss_avoids_a_bad_pair_in_both_passes(devices, direction):
    source, target = (devices[index] for index in direction)
    logits = leaf(4, 9, device=devices[1])
    labels = torch.arange(1, 5)
    expected = torch.autograd.grad(pydevsync.cross_entropy(logits, labels), logits)
    with faulty_pair(source, target, "zeros"):
        loss = pydevsync.cross_entropy(logits, labels.to(devices[0]), output_device=devices[0])
        assert loss.item() > 0
        assert_same(torch.autograd.grad(loss, logits), expected)


@pytest.mark.virtual
def test_a_probe_without_memory_is_made_again_later(devices):
    source, target = devices[:2]
    values = torch.arange(1.0, 10.0)
    with faulty_pair(source, target, "zeros"):
        with mock.patch.object(health, "_probe_copies", side_effect=torch.OutOfMemoryError):
            assert_same(pydevsync.migrate(values.to(source), target), values)
        with pytest.warns(pydevsync.DeviceWarning, match="delivered wrong data"):
            assert_same(pydevsync.migrate(values.to(source), target), values)


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("setting", ["peer"], indirect=True)
@pytest.mark.virtual
def test_the_small_all_reduce_takes_3n_calls(emulated, devices, setting, count):
    trees = [[torch.ones(9, device=device) for _ in range(5)] for device in devices[:count]]
    pydevsync.all_reduce(trees)
    emulated.pds_take_queueing_calls()
    with traffic() as counts:
        results = pydevsync.all_reduce(trees)
    assert (emulated.pds_take_queueing_calls(), counts.copies) == (3 * count - 1, 0)
    assert_same(results, [[torch.full((9,), float(count))] * 5] * count)


@pytest.mark.parametrize("setting", ["peer"], indirect=True)
@pytest.mark.virtual
def test_peers_that_cannot_be_mapped_get_copies(emulated, devices, setting):
    with faulty_pair(devices[0], devices[2], "no peer access"):
        run_checked(WORK["small all_reduce"], devices[:3])
    run_checked(WORK["small all_reduce"], devices[3:16])
    assert not health._mapped[0, 2]
    assert sum(health._mapped.get((3, peer), False) for peer in range(16)) == 8


@pytest.mark.virtual
def test_peer_kernels_are_opt_in(emulated, devices):
    run_checked(WORK["small all_reduce"], devices[:3])
    assert not health._mapped


@pytest.mark.parametrize("setting", ["direct", "peer"], indirect=True)
@pytest.mark.virtual
def test_a_failure_at_any_runtime_call_leaves_the_inputs_intact(emulated, devices, setting):
    inputs = [torch.ones(9, device=device) for device in devices[1:3]]
    pydevsync.all_reduce(inputs)
    context = emulated.pds_current_context()
    for calls in itertools.count():
        emulated.pds_fail_after(calls, 700)
        with check_streams():
            try:
                pydevsync.all_reduce(inputs)
                break
            except RuntimeError as error:
                assert "CUDA error 700" in str(error)
            for tensor in inputs:
                tensor.mul_(1)
        assert_same(inputs, [torch.ones(9)] * 2)
        assert (emulated.pds_last_error(), emulated.pds_current_context()) == (0, context)
    assert calls > 8 and not emulated.pds_fail_after(-1, 0)


@pytest.mark.distinct_devices(2)
def test_capture_is_refused_and_probes_nothing(devices, monkeypatch):
    for module in (links, health):
        monkeypatch.setattr(module, "is_capturing", lambda: True)
    x = torch.ones(2, 3, device=devices[0])
    with pytest.raises(RuntimeError, match="cannot be captured"):
        pydevsync.migrate(x, devices[1])
    with pytest.raises(RuntimeError, match="cannot be captured"):
        pydevsync.cross_entropy(x, torch.arange(2, device=devices[1]))
    assert health.is_direct(*devices[:2])
    assert not health._faults


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.virtual
def test_the_cpu_still_works_after_a_fork(devices):
    def child():
        assert pydevsync.migrate([torch.ones(3)], "cpu", dtype=torch.float16)[0].tolist() == [1] * 3

    run_checked(WORK["all_reduce"], devices[:2])
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


SELFTEST = """
    import sys
    from pydevsync import _cli
    from pydevsync._transport import health
    from pydevsync.testing import enable_virtual_devices, faulty_pair

    a, b = enable_virtual_devices(2)
    if sys.argv[1] == "after the probe":
        health.is_direct(a, b)
    with faulty_pair(a, b, "garbage"):
        sys.exit(_cli.main(["selftest"]))
"""


@pytest.mark.virtual
def test_selftest_shows_a_bad_pair_and_fails_on_a_wrong_result():
    done = run_python(SELFTEST, "from the start")
    assert done.returncode == 0, done.stdout + done.stderr
    routes = {tuple(line.split()[:2]): line for line in done.stdout.splitlines()}
    assert "through the host" in routes["virt:0", "virt:1"]
    assert "direct" in routes["virt:1", "virt:0"]
    done = run_python(SELFTEST, "after the probe")
    assert done.returncode == 1 and "FAILED migrate, float32, virt:0 to virt:1" in done.stdout


@pytest.mark.parametrize("setting", ["staged"], indirect=True)
@pytest.mark.distinct_devices(2)
def test_one_element_of_any_stride_is_staged(devices, setting):
    x = torch.arange(10.0).view(2, 5).to(devices[0])
    assert pydevsync.migrate(x[:1, 2], devices[1]).tolist() == [2]
    assert pydevsync.migrate(x[0, 3].expand(1), devices[1]).tolist() == [3]
