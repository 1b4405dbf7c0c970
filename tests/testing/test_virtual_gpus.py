"""`pydevsync run --virtual-gpus`, seen from outside. on_virtual_gpus/ has the tests inside it."""

import re
import sys
import textwrap

import pytest
import torch

from pydevsync.testing import _library
from support.commands import RUN, finish, run_python
from support.paths import CASES, TESTS

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
TWO_GPUS = [*RUN, "--virtual-gpus", "2"]
MISTAKE = "import torch; print((torch.ones(1, device=0) + torch.ones(1, device=1)).item())"

pytestmark = [
    pytest.mark.virtual,
    pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch"),
]


@pytest.fixture(autouse=True, scope="module")
def _build_library():
    _library.build("cuda")


def run_program(folder, program, *options):
    script = folder / "program.py"
    script.write_text(textwrap.dedent(program))
    done = finish([*TWO_GPUS, *options, script])
    assert done.returncode == 0, done.stderr
    return done


def test_the_tests_that_run_on_virtual_gpus():
    machine = ["--virtual-gpus", "4", "--gpu-memory", "1GiB", "--no-repairs"]
    paths = ["testing/on_virtual_gpus", "testing/test_instruments.py", "testing/test_timeline.py"]
    done = finish([*RUN, *machine, "-m", "pytest", "-q", *paths], cwd=TESTS, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr


def torchrun(ranks):
    return ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks]


def assert_every_check_passed(program, done):
    """Each of these programs prints the name of a check_ function when it has passed."""
    assert done.returncode == 0, done.stderr
    passed = re.findall(r"check_\w+", done.stdout)
    assert passed == re.findall(r"^def (check_\w+)", program.read_text(), re.M)


@pytest.mark.parametrize(
    "command", [[*TWO_GPUS, "--no-repairs"], RUN], ids=["on virtual GPUs", "repaired, without GPUs"]
)
def test_nccl_under_torchrun(command):
    program = CASES / "nccl_ranks.py"
    done = finish([*command, *torchrun(2), program], timeout=300)
    assert_every_check_passed(program, done)


def test_our_collectives_between_ranks_on_nccl():
    program = CASES / "ranks_on_nccl.py"
    command = [*RUN, "--virtual-gpus", "3", "--no-repairs", *torchrun(3), program]
    done = finish(command, timeout=300, GLOO_SOCKET_IFNAME=LOOPBACK)
    assert_every_check_passed(program, done)


def test_a_mistake_is_repaired_unless_repairs_are_off():
    assert finish([*TWO_GPUS, "-c", MISTAKE]).stdout == "2.0\n"
    done = finish([*TWO_GPUS, "--no-repairs", "-c", MISTAKE])
    assert done.returncode == 1
    assert "RuntimeError: Expected all tensors to be on the same device" in done.stderr


def test_a_copy_between_gpus_too_full_for_the_probe(tmp_path):
    program = "import torch; print(torch.ones(2).cuda().cuda(1).tolist())"
    assert run_program(tmp_path, program, "--gpu-memory", "512KiB").stdout == "[1.0, 1.0]\n"


def test_the_report_at_exit(tmp_path):
    program = """
        import torch
        first = torch.ones(1 << 18).cuda()
        for _ in range(3):
            first[:256].cuda(1)
    """
    assert run_program(tmp_path, program, "--no-repairs").stderr.splitlines()[1:] == [
        "  cuda:0: peak memory 1.0 MiB",
        "  cuda:1: peak memory 1.0 KiB",
        "  cpu to cuda:0: 1 copy, 1.0 MiB",
        "  cuda:0 to cuda:1: 3 copies, 3.0 KiB",
    ]


@pytest.mark.parametrize(("options", "size"), [([], 16 << 30), (["--gpu-memory", "3MiB"], 3 << 20)])
def test_the_memory_of_each_gpu(tmp_path, options, size):
    program = "import torch; print(torch.cuda.get_device_properties(1).total_memory)"
    done = run_program(tmp_path, program, *options)
    assert int(done.stdout) == size
    assert done.stderr == ""


def test_children_have_the_gpus_and_share_tensors_on_them(tmp_path):
    program = """
        import os, subprocess, sys, torch

        def add(rank, shared):
            shared += torch.cuda.device_count()

        def use_after_fork():
            try:
                torch.ones(1).cuda()
            except RuntimeError as error:
                print(str(error).partition(".")[0], flush=True)

        if __name__ == "__main__":
            shared = torch.ones(2, device="cuda:1")
            torch.multiprocessing.spawn(add, (shared,))
            print(shared.tolist(), flush=True)
            forked = torch.multiprocessing.get_context("fork").Process(target=use_after_fork)
            forked.start()
            forked.join()
            os.environ["CUDA_VISIBLE_DEVICES"] = "1"
            subprocess.run([sys.executable, "-c", "import torch; print(torch.cuda.device_count())"])
    """
    lines = run_program(tmp_path, program).stdout.splitlines()
    assert lines == ["[3.0, 3.0]", "Cannot re-initialize CUDA in forked subprocess", "1"]


def test_a_triton_kernel_is_refused(tmp_path):
    package = tmp_path / "triton" / "runtime"
    package.mkdir(parents=True)
    (package / "jit.py").write_text("class JITFunction:\n    def run(self): pass\n")
    program = """
        import pytest, torch
        from triton.runtime.jit import JITFunction

        with pytest.raises(NotImplementedError, match="cannot run a Triton kernel"):
            JITFunction().run()
    """
    run_program(tmp_path, program)


@pytest.mark.parametrize("toolkit", ["cuda", "hip", "xpu"])
def test_a_gpu_build_of_torch_is_refused_before_the_program_starts(tmp_path, toolkit):
    fake_torch = tmp_path / "torch"
    fake_torch.mkdir()
    (fake_torch / "__init__.py").touch()
    (fake_torch / "version.py").write_text(f"cuda = hip = xpu = None\n{toolkit} = '1.0'")
    done = finish([*TWO_GPUS, "-c", "print('started')"], PYTHONPATH=str(tmp_path))
    assert (done.returncode, done.stdout) == (1, "")
    assert "need a CPU build of torch" in done.stderr


def test_a_torch_that_was_imported_too_early_is_explained():
    done = run_python("import torch; from pydevsync.testing import _cuda; _cuda.enable(2, 1 << 30)")
    assert done.returncode == 1
    assert "virtual GPUs cannot start, since torch's accelerator is" in done.stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--virtual-gpus", "0"],
        ["--virtual-gpus", "33"],
        ["--virtual-gpus", "2", "--gpu-memory", "lots"],
        ["--virtual-gpus", "2", "--gpu-memory", "0"],
        ["--gpu-memory", "1GiB"],
    ],
)
def test_a_bad_option(options):
    done = finish([*RUN, *options, "-c", "print('started')"])
    assert (done.returncode, done.stdout) == (2, "")
    assert options[-2] in done.stderr.splitlines()[-1]
