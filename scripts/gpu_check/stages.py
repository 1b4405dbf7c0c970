"""What each stage runs, on a GPU and in a rehearsal."""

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
LIMITS = {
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


def _python(module: str, *arguments: object) -> Command:
    return [sys.executable, "-m", module, *map(str, arguments)]


def _on_device(module: str, *arguments: str, rehearse: bool) -> Command:
    """Return a command whose CUDA kernels run on the GPU, or in a rehearsal on the emulator."""
    if rehearse:
        return _python("gpu_check.on_emulator", module, *arguments)
    return _python(module, *arguments)


def _pytest(*selection: object, processes: int) -> Command:
    # Each test is named as it starts, so the log is of use even if the stage is cut off.
    command = _python("pytest", "-v", "--tb=short", "-p", "no:cacheprovider", *selection)
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(processes)]
    return command


def _build(chosen: Sequence[str], rehearse: bool) -> Command:
    if rehearse:
        return _python("gpu_check.on_emulator")
    if "build" in chosen:
        return _python("gpu_check.build")
    return _python("gpu_check.build", "--if-needed")


def _kernels(rehearse: bool) -> Command:
    if rehearse:
        files = TESTS / "backends/test_bulk_kernels.py", TESTS / "csrc/test_emulator.py"
        return _pytest(*files, "-k", "emulated or order_of_warps", processes=2)
    return _pytest(TESTS, "--gpu", "--huge", "-m", "gpu", processes=4)


def _speed(results: Path, rehearse: bool) -> Command:
    command = [sys.executable, str(ROOT / "benchmarks" / "run.py"), f"--out={results}"]
    command += ["--only=loss", "--only=fused_head", "--only=post_training"]
    command += ["--group=headline", "--group=variants", "--no-virtual"]
    if rehearse:
        return [*command, "--device=cpu", "--quick"]
    return [*command, "--device=cuda:0", "--seconds=1"]


def find_cuda_tool(name: str) -> str | None:
    """Look on the PATH, and then where a CUDA toolkit usually is."""
    toolkits = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    return shutil.which(name, path=os.pathsep.join(folders))


def _sanitize(rehearse: bool) -> list[Command]:
    program = _on_device("gpu_check.launch_kernels", rehearse=rehearse)
    if rehearse:
        return [program]  # the emulator itself refuses an access out of bounds or misaligned
    sanitizer = find_cuda_tool("compute-sanitizer") or "compute-sanitizer"
    commands = []
    for tool, options in _SANITIZER_TOOLS.items():
        command = [sanitizer, f"--tool={tool}", f"--prefix={tool}:", "--error-exitcode=1"]
        command += ["--launch-timeout=0", "--print-limit=20", *options]
        commands.append([*command, *program])
    return commands


def _suite(rehearse: bool) -> Command:
    selection = "-m", "device and not gpu"
    if rehearse:
        return _pytest(TESTS / "test_comm.py", "--like-one-gpu", *selection, processes=2)
    return _pytest(TESTS, "--gpu", *selection, processes=8)


def _environment(rehearse: bool) -> dict[str, str]:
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


def plan(chosen: Sequence[str], scratch: Path, rehearse: bool) -> list[Stage]:
    """Return the chosen stages in order, and the build too if one of them needs the module.

    Args:
        scratch: A folder for the figures of the stages, from which they go into the summary.
    """
    facts, speed = scratch / "facts", scratch / "speed"
    two_threads = {"OMP_NUM_THREADS": "2"}
    # torch's allocator would hide an overrun inside one of its large blocks.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    stages = [
        Stage("facts", [_python("gpu_check.facts", facts, "cpu" if rehearse else "cuda")], facts),
        Stage("build", [_build(chosen, rehearse)], required=True),
        Stage("selftest", [_on_device("pydevsync", "selftest", rehearse=rehearse)]),
        Stage("kernels", [_kernels(rehearse)], environment={"OMP_NUM_THREADS": "4"}),
        Stage("speed", [_speed(speed, rehearse)], results=speed),
        Stage(
            "sanitize",
            _sanitize(rehearse),
            environment=two_threads | uncached,
            refusal=_SANITIZER_REFUSAL,
        ),
        Stage("suite", [_suite(rehearse)], environment=two_threads, beside="sanitize"),
    ]
    for stage in stages:
        stage.limit = LIMITS[stage.name] * (_REHEARSAL_SLOWDOWN if rehearse else 1)
        stage.environment = _environment(rehearse) | stage.environment
    wanted = set(chosen)
    if wanted != {"facts"}:
        wanted.add("build")
    return [stage for stage in stages if stage.name in wanted]
