"""Chooses the devices of a test run, and the tests that suit them.

By default the process has virtual devices, and the CUDA kernels run on the emulator. Both must be
compiled, so a test that uses them counts as slow, and a run with no slow test goes without them.
With --gpu the process has the machine's real GPUs instead; the two kinds cannot share a process.
torch is imported only once that choice is made, so the fixtures are in support/fixtures.py.

Under `pydevsync run --virtual-gpus` the process has virtual GPUs, and runs the tests that are
marked for them. testing/test_virtual_gpus.py starts such a run.
"""

import os

import pytest

pytest.register_assert_rewrite("support")

CPU_BACKENDS = ("reference", "portable", "avx2", "avx512", "neon")
DEVICE_MARKS = ("device", "virtual", "virtual_gpus", "both_kinds", "distinct_devices")
ON_VIRTUAL_GPUS = "PYDEVSYNC_VIRTUAL_GPUS" in os.environ


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use real GPUs, not virtual devices")
    parser.addoption("--huge", action="store_true", help="also test past 2^31 elements (10 GB)")
    parser.addoption(
        "--architectures", action="store_true", help="also test every model of transformers"
    )
    parser.addoption(
        "--catalogue", action="store_true", help="also compare install on all of torch's modules"
    )
    parser.addoption(
        "--no-devices", action="store_true", help="leave out the tests that need an accelerator"
    )
    parser.addoption(
        "--like-one-gpu",
        action="store_true",
        help="run what --gpu runs on one GPU, with a virtual device in its place",
    )


def pytest_configure(config):
    os.environ["PYDEVSYNC_STRICT"] = "1"
    # TF32 errs by more than the tests allow. This variable also reaches child processes.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # Tests run side by side, and torch's idle threads would spin on the other's core.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not uses_cuda(config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    import torch

    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    if uses_cuda(config) and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a CUDA build of torch and a GPU")
    config.pluginmanager.import_plugin("support.fixtures")


def uses_cuda(config):
    return config.getoption("--gpu") or ON_VIRTUAL_GPUS


def selects_for_gpus(config):
    return config.getoption("--gpu") or config.getoption("--like-one-gpu")


def backend_of(item):
    """Return the name of the back end that a test was given, or None."""
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def needs_devices(item):
    has_fixture = "devices" in item.fixturenames or "emulated" in item.fixturenames
    return has_fixture or any(map(item.get_closest_marker, DEVICE_MARKS))


def is_left_out(item):
    config = item.config
    if config.getoption("--no-devices") and needs_devices(item):
        return True
    if item.get_closest_marker("huge") and not config.getoption("--huge"):
        return True
    if item.get_closest_marker("architectures") and not config.getoption("--architectures"):
        return True
    if item.get_closest_marker("catalogue") and not config.getoption("--catalogue"):
        return True
    if item.get_closest_marker("virtual_gpus"):
        return not ON_VIRTUAL_GPUS
    if ON_VIRTUAL_GPUS and not config.getoption("--gpu"):
        return item.get_closest_marker("both_kinds") is None
    if item.get_closest_marker("gpu"):
        return not config.getoption("--gpu")
    if not selects_for_gpus(config):
        return False
    return item.get_closest_marker("virtual") is not None or backend_of(item) in CPU_BACKENDS


@pytest.hookimpl(tryfirst=True)  # so that -m sees the marks that are added here
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]
    for item in items:
        if "devices" in item.fixturenames or item.get_closest_marker("gpu"):
            item.add_marker("device")
        if needs_devices(item):
            item.add_marker("slow")


def pytest_collection_finish(session):
    """Enable the virtual devices before the first backward pass, unless every test is quick."""
    from pydevsync.testing import enable_virtual_devices

    config = session.config
    if uses_cuda(config) or config.getoption("--no-devices"):
        return
    if any(item.get_closest_marker("slow") for item in session.items):
        enable_virtual_devices(1 if config.getoption("--like-one-gpu") else 16)


def pytest_runtest_setup(item):
    from pydevsync._devices import accelerators

    for mark in item.iter_markers("distinct_devices"):
        (count,) = mark.args
        if len(accelerators()) < count:
            pytest.skip(f"needs {count} different accelerators")


def pytest_terminal_summary(terminalreporter, config):
    """Say what a run on GPUs has not shown, so that a green one is not taken for more."""
    from pydevsync._devices import accelerators

    if not selects_for_gpus(config):
        return
    terminalreporter.section("not covered")
    terminalreporter.line(
        "The CPU's back ends, races and planted faults are tested only without --gpu."
    )
    if config.getoption("--like-one-gpu") or len(accelerators()) == 1:
        terminalreporter.line(
            "With one GPU, nothing ran between two: no probe, peer copy, peer kernel or NCCL."
        )
    skipped = terminalreporter.stats.get("skipped", [])
    lacking = [report for report in skipped if "distinct_devices" in report.keywords]
    if lacking:
        terminalreporter.line(f"Tests that were skipped for want of more GPUs: {len(lacking)}.")
