"""Installs the package in each way that users do, outside the checkout, and runs it there.

It checks the last commit, on Linux. All checks together take about an hour and a half on two cores,
and the oldest and newest torch are CUDA builds of several GB each.
"""

import argparse
import functools
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from collections.abc import Callable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # pip wants a host
OLDEST_TORCH = "2.10.0"
USUAL_TORCH = "2.13.0"
NEWEST_TORCH = "2.16.0"
NO_SPILLS = "-Xptxas -v,--warn-on-spills,--warning-as-error"
CPU_KERNELS_BUILT = "cpu kernels: built"


class CheckFailed(Exception):
    """A command has failed, or an installation is not as it should be."""


def run(*command: object, cwd: Path, **variables: str) -> str:
    """Return the output of a command with these environment variables, or raise if it fails."""
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=os.environ | variables, text=True, capture_output=True
    )
    if done.returncode != 0:
        raise CheckFailed(f"{shlex.join(words)}\n{done.stdout}{done.stderr}")
    return done.stdout


def last_line(text: str) -> str:
    return text.strip().splitlines()[-1]


def hiding_nvcc(empty_folder: Path) -> list[str]:
    """Return the start of a command that sees no toolkit, in a mount namespace of its own."""
    steps = ["unset CUDACXX CUDA_HOME CUDA_PATH PYDEVSYNC_BUILD"]
    for folder in os.get_exec_path():
        compiler = shutil.which("nvcc", path=folder)
        if compiler is not None:
            steps.append(shlex.join(["mount", "--bind", os.devnull, compiler]))
    if os.path.isdir("/usr/local/cuda"):
        steps.append(shlex.join(["mount", "--bind", str(empty_folder), "/usr/local/cuda"]))
    script = " && ".join([*steps, 'exec "$@"'])
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


class Environment:
    """A new virtual environment, which replaces any that was in its folder."""

    def __init__(self, folder: Path) -> None:
        venv.create(folder, with_pip=True, clear=True)
        self.folder = folder
        self.python = folder / "bin" / "python"

    def install(self, *arguments: object, prefix: Sequence[str] = (), **variables: str) -> None:
        """Run ``pip install``, behind the command in ``prefix`` if there is one."""
        pip_install = [self.python, "-m", "pip", "install"]
        run(*prefix, *pip_install, *arguments, cwd=self.folder, **variables)

    def find(self, pattern: str) -> Path:
        """Return a file of the installed package, or raise if it has none of that name."""
        paths = list(self.folder.glob(f"lib/*/site-packages/pydevsync/{pattern}"))
        if not paths:
            raise CheckFailed(f"the installed package has no {pattern}")
        return paths[0]

    def build_report(self) -> str:
        return self.find("_build_report.txt").read_text()


class Release:
    """The last commit's sdist and wheel, and the checks of them. Each check returns a summary."""

    def __init__(self, work: Path) -> None:
        self.work = work

    @functools.cached_property
    def dist(self) -> Path:
        """The folder that holds the sdist, and the wheel that was built from it."""
        run("git", "clone", ROOT, "clone", cwd=self.work)
        builder = Environment(self.work / "builder")
        builder.install("build")
        run(builder.python, "-m", "build", "--outdir", "dist", "clone", cwd=self.work)
        return self.work / "dist"

    @property
    def sdist(self) -> str:
        return next(self.dist.glob("*.tar.gz")).as_uri()

    @property
    def wheel(self) -> str:
        return next(self.dist.glob("*.whl")).as_uri()

    @functools.cached_property
    def sources(self) -> Path:
        """The unpacked sdist, without the Python package that would hide the installed one."""
        with tarfile.open(next(self.dist.glob("*.tar.gz"))) as archive:
            archive.extractall(self.work / "sources", filter="data")
        (folder,) = (self.work / "sources").iterdir()
        for path in list((folder / "pydevsync").rglob("*.py")):
            path.unlink()
        return folder

    def check_example(self, url: str, *, expected: str, **variables: str) -> str:
        """Install from a URL, look for ``expected`` in doctor's report, and run an example."""
        user = Environment(self.work / "user")
        user.install(f"torch=={USUAL_TORCH}", f"pydevsync[examples] @ {url}", **variables)
        user.find("py.typed")
        report = run(user.python.with_name("pydevsync"), "doctor", cwd=self.work)
        if expected not in report:
            raise CheckFailed(f"expected {expected!r}, but got\n{report}")
        example = self.sources / "examples" / "finetune_split.py"
        return last_line(run(user.python, example, "--steps", "2", cwd=self.work))

    def check_tests(self, torch_version: str) -> str:
        """Run the sdist's tests on the wheel, with another version of torch."""
        user = Environment(self.work / "user")
        user.install(f"torch=={torch_version}", f"pydevsync[test] @ {self.wheel}")
        shutil.rmtree(self.sources / "build", ignore_errors=True)
        pytest = user.python.with_name("pytest")
        return last_line(run(pytest, "-q", "-n", "2", cwd=self.sources))

    def check_toolkits(self, compilers: Sequence[str]) -> str:
        """Build the CUDA kernels with each nvcc, and fail if one spills a register."""
        summaries = []
        for nvcc in compilers:
            user = Environment(self.work / "user")
            user.install(
                "--no-deps", self.sdist, CUDACXX=nvcc, PYDEVSYNC_BUILD="cuda", CUDAFLAGS=NO_SPILLS
            )
            summaries.append(last_line(user.build_report()))
        return "; ".join(summaries)

    def check_without_toolkit(self) -> str:
        """Install with a mock driver and no nvcc in sight, so NVIDIA's packages must supply it."""
        folder = self.work / "no-toolkit"
        (folder / "empty").mkdir(parents=True)
        driver = self.sources / "tests" / "cases" / "mock_driver.c"
        run("cc", "-shared", "-fPIC", driver, "-o", "libcuda.so.1", cwd=folder)
        user = Environment(self.work / "user")
        user.install(
            "--no-deps",
            self.sdist,
            prefix=hiding_nvcc(folder / "empty"),
            LD_LIBRARY_PATH=str(folder),
            MOCK_CUDA_VERSION="13000",
            MOCK_GPUS="90",
            CUDAARCHS="90",
        )
        report = user.build_report()
        if "cuda: built with nvcc 13.0" not in report:
            raise CheckFailed(f"expected the CUDA module, but got\n{report}")
        user.find("_cuda.*.so")
        return last_line(report)


def make_checks(release: Release, compilers: Sequence[str]) -> dict[str, Callable[[], str]]:
    """Return each check by its name. Nothing is built until one is called."""
    check_example = release.check_example
    return {
        "sdist": lambda: check_example(release.sdist, expected=CPU_KERNELS_BUILT),
        "wheel": lambda: check_example(release.wheel, expected=CPU_KERNELS_BUILT),
        "git": lambda: check_example(GIT_URL, expected=CPU_KERNELS_BUILT),
        "no-nvcc": lambda: check_example(
            release.sdist, expected="cuda kernels: not built", CUDACXX="absent"
        ),
        "no-toolkit": release.check_without_toolkit,
        "no-compiler": lambda: check_example(
            release.sdist, expected="no working C++ compiler", CXX="false"
        ),
        "oldest": lambda: release.check_tests(OLDEST_TORCH),
        "newest": lambda: release.check_tests(NEWEST_TORCH),
        "toolkits": lambda: release.check_toolkits(compilers or ["nvcc"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", metavar="CHECK", help="may be repeated")
    parser.add_argument("--nvcc", action="append", default=[], help="each toolkit to compile with")
    arguments = parser.parse_args()
    os.environ["PIP_NO_CACHE_DIR"] = "1"  # a cached wheel would hide the build
    with tempfile.TemporaryDirectory() as work:
        checks = make_checks(Release(Path(work)), arguments.nvcc)
        names = arguments.only or list(checks)
        for name in names:
            if name not in checks:
                parser.error(f"there is no check {name!r}. The checks are {', '.join(checks)}.")
        failed = []
        for name in names:
            print(f"{name}: ...", file=sys.stderr, flush=True)
            try:
                print(f"{name}: {checks[name]()}", flush=True)
            except CheckFailed as error:
                print(f"{name}: FAILED: {error}", flush=True)
                failed.append(name)
    if failed:
        sys.exit(f"These checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
