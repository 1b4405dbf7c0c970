"""Says what each stage runs, on a GPU and in a rehearsal.

A *rehearsal* checks these scripts on a machine with no GPU. Its stages are small, and run on the
CUDA emulator or the CPU.
"""

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from gpu_check.runner import Command, Stage

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests"

# In seconds, and in the order of the run. The last two stages run side by side.
TIME_LIMITS = {
    "facts": 15,
    "build": 90,
    "selftest": 35,
    "kernels": 70,
    "speed": 220,
    "sanitize": 180,
    "suite": 180,
}
# A rehearsal may have two busy cores, and compiles the emulator on them.
_REHEARSAL_SLOWDOWN = 4

_OUR_KERNELS = ("--kernel-name", "kns=pydevsync")
_SANITIZER_TOOLS = {
    # Our code checks each of its own calls, and torch makes some that it expects to fail.
    "memcheck": (*_OUR_KERNELS, "--padding=32", "--report-api-errors=no"),
    "racecheck": _OUR_KERNELS,
    "synccheck": _OUR_KERNELS,
    "initcheck": (),  # it must see what torch's kernels write, too
}
_SANITIZER_REFUSAL = r"Device not supported|Detected an unsupported driver version"


def find_cuda_tool(name: str) -> str | None:
    """Return the path of a program that is on the PATH, or where a CUDA toolkit usually is."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = os.get_exec_path() + [f"{toolkit}/bin" for toolkit in toolkits if toolkit]
    return shutil.which(name, path=os.pathsep.join(folders))


def _module_command(module: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-m", module, *map(str, arguments)]


def _device_command(module: str, *arguments: str, rehearse: bool) -> Command:
    """Return a command whose CUDA kernels run on the GPU, or in a rehearsal on the emulator."""
    if rehearse:
        return _module_command("gpu_check.on_emulator", module, *arguments)
    return _module_command(module, *arguments)


def _pytest_command(*selection: str | Path, processes: int) -> Command:
    # Each test is named as it starts, so the log is of use even if the stage is cut off.
    command = _module_command("pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *selection)
    if importlib.util.find_spec("xdist") is not None:
        command += ["-n", str(processes)]
    return command


def _build_command(*, always: bool, rehearse: bool) -> Command:
    if rehearse:
        return _module_command("gpu_check.on_emulator")
    if always:
        return _module_command("gpu_check.build")
    return _module_command("gpu_check.build", "--if-needed")


def _kernel_tests_command(*, rehearse: bool) -> Command:
    if rehearse:
        files = [TESTS / "backends/test_bulk_kernels.py", TESTS / "csrc/test_emulator.py"]
        return _pytest_command(*files, "-k", "emulated or order_of_warps", processes=2)
    return _pytest_command(TESTS, "--gpu", "--huge", "-m", "gpu", processes=4)


def _benchmarks_command(results_folder: Path, *, rehearse: bool) -> Command:
    command = [sys.executable, str(ROOT / "benchmarks" / "run.py"), f"--out={results_folder}"]
    command += ["--only=loss", "--only=fused_head", "--only=post_training"]
    command += ["--group=headline", "--group=variants", "--no-virtual"]
    if rehearse:
        return [*command, "--device=cpu", "--quick"]
    return [*command, "--device=cuda:0", "--seconds=1"]


def _sanitizer_commands(*, rehearse: bool) -> list[Command]:
    program = _device_command("gpu_check.launch_kernels", rehearse=rehearse)
    if rehearse:
        return [program]  # the emulator itself refuses an access out of bounds or misaligned
    # If it is missing, the bare name fails to start, and the stage is reported as unavailable.
    sanitizer = find_cuda_tool("compute-sanitizer") or "compute-sanitizer"
    commands = []
    for tool, options in _SANITIZER_TOOLS.items():
        command = [sanitizer, f"--tool={tool}", f"--prefix={tool}:", "--error-exitcode=1"]
        command += ["--launch-timeout=0", "--print-limit=20", *options]
        commands.append([*command, *program])
    return commands


def _device_tests_command(*, rehearse: bool) -> Command:
    selection = ["-m", "device and not gpu"]  # the kernels stage has run those that are marked gpu
    if rehearse:
        return _pytest_command(TESTS / "test_comm.py", "--like-one-gpu", *selection, processes=2)
    return _pytest_command(TESTS, "--gpu", *selection, processes=8)


def _common_environment(*, rehearse: bool) -> dict[str, str]:
    # The build needs the cmake and ninja beside the interpreter, even if it is not activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    environment = {
        "PATH": path,
        "PYDEVSYNC_STRICT": "1",
        "PYDEVSYNC_KERNELS": "auto",
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
    }
    if rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def plan(chosen: Sequence[str], scratch: Path, *, rehearse: bool) -> list[Stage]:
    """Return the chosen stages in order, and the build too if one of them needs the module.

    Args:
        scratch: A folder for the figures of the stages, from which they go into the summary.
    """
    facts_folder = scratch / "facts"
    speed_folder = scratch / "speed"
    device_type = "cpu" if rehearse else "cuda"
    stages = [
        Stage(
            "facts",
            [_module_command("gpu_check.facts", facts_folder, device_type)],
            results_folder=facts_folder,
        ),
        Stage(
            "build", [_build_command(always="build" in chosen, rehearse=rehearse)], required=True
        ),
        Stage("selftest", [_device_command("pydevsync", "selftest", rehearse=rehearse)]),
        Stage(
            "kernels",
            [_kernel_tests_command(rehearse=rehearse)],
            environment={"OMP_NUM_THREADS": "4"},
        ),
        Stage(
            "speed",
            [_benchmarks_command(speed_folder, rehearse=rehearse)],
            results_folder=speed_folder,
        ),
        Stage(
            "sanitize",
            _sanitizer_commands(rehearse=rehearse),
            # torch's allocator would hide an overrun inside one of its large blocks.
            environment={"OMP_NUM_THREADS": "2", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            unavailable_pattern=_SANITIZER_REFUSAL,
        ),
        Stage(
            "suite",
            [_device_tests_command(rehearse=rehearse)],
            environment={"OMP_NUM_THREADS": "2"},
            runs_beside="sanitize",
        ),
    ]
    slowdown = _REHEARSAL_SLOWDOWN if rehearse else 1
    for stage in stages:
        stage.time_limit = TIME_LIMITS[stage.name] * slowdown
        stage.environment = _common_environment(rehearse=rehearse) | stage.environment

    names = set(chosen)
    if names != {"facts"}:  # only that stage does not import the project
        names.add("build")
    return [stage for stage in stages if stage.name in names]
