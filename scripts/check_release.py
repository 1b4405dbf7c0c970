"""Installs the package in each way that users do, outside the checkout, and runs it there.

It checks the last commit. All checks together take about an hour on two cores.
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
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # pip wants a host
OLDEST, USUAL, NEWEST = "2.10.0", "2.13.0", "2.14.1"
NO_SPILLS = "-Xptxas -v,--warn-on-spills,--warning-as-error"


def run(*command: object, cwd: Path, **variables: str) -> str:
    environment = {**os.environ, **variables}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, text=True, capture_output=True
    )
    if done.returncode:
        raise SystemExit(f"FAILED {' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


class Release:
    def __init__(self, work: Path) -> None:
        self.work = work

    def environment(self, name: str, *requirements: object, **variables: str) -> Path:
        """Returns the interpreter of a fresh environment."""
        venv.create(self.work / name, with_pip=True, clear=True)
        python = self.work / name / "bin" / "python"
        run(
            python,
            "-m",
            "pip",
            "install",
            "--no-compile",
            *requirements,
            cwd=self.work,
            **variables,
        )
        return python

    @functools.cached_property
    def dist(self) -> Path:
        run("git", "clone", ROOT, "clone", cwd=self.work)
        builder = self.environment("builder", "build")
        run(builder, "-m", "build", "--outdir", "dist", "clone", cwd=self.work)
        return self.work / "dist"

    def artefact(self, pattern: str) -> Path:
        return next(self.dist.glob(pattern))

    @functools.cached_property
    def sources(self) -> Path:
        """The sdist, without the Python package that would hide the installed one."""
        with tarfile.open(self.artefact("*.tar.gz")) as archive:
            archive.extractall(self.work / "sources", filter="data")
        (folder,) = (self.work / "sources").iterdir()
        for path in list((folder / "pydevsync").rglob("*.py")):
            path.unlink()
        return folder

    def main_job(self, source: str, expected: str, **variables: str) -> str:
        """The build report must contain ``expected``."""
        requirement = f"pydevsync[examples] @ {source}"
        python = self.environment("user", f"torch=={USUAL}", requirement, **variables)
        report = run(python.with_name("pydevsync"), "doctor", cwd=self.work)
        if expected not in report or not list(python.parent.parent.rglob("pydevsync/py.typed")):
            raise SystemExit(f"FAILED: expected {expected!r} and py.typed, but got\n{report}")
        example = self.sources / "examples" / "finetune_split.py"
        return run(python, example, "--steps", "2", cwd=self.work).splitlines()[-1]

    def tests(self, torch: str) -> str:
        python = self.environment("user", f"torch=={torch}", f"{self.artefact('*.whl')}[test]")
        shutil.rmtree(self.sources / "build", ignore_errors=True)
        return run(python.with_name("pytest"), "-q", cwd=self.sources).splitlines()[-1]

    def compiles(self, nvcc: str) -> str:
        variables = {"CUDACXX": nvcc, "PYDEVSYNC_BUILD": "cuda", "CUDAFLAGS": NO_SPILLS}
        python = self.environment("user", "--no-deps", self.artefact("*.tar.gz"), **variables)
        return next(python.parent.parent.rglob("_build_report.txt")).read_text().splitlines()[-1]

    def without_toolkit(self) -> str:
        """Install with a mock driver and no nvcc in sight, so NVIDIA's packages must supply it."""
        folder = self.work / "no-toolkit"
        (folder / "empty").mkdir(parents=True)
        driver = self.sources / "tests" / "cases" / "mock_driver.c"
        run("cc", "-shared", "-fPIC", driver, "-o", "libcuda.so.1", cwd=folder)
        venv.create(folder / "user", with_pip=True)
        python = folder / "user" / "bin" / "python"
        install = [python, "-m", "pip", "install", "--no-deps", self.artefact("*.tar.gz")]
        variables = {"LD_LIBRARY_PATH": str(folder), "MOCK_CUDA_VERSION": "13000"}
        variables |= {"MOCK_GPUS": "90", "CUDAARCHS": "90"}
        run(*hiding_nvcc(folder / "empty"), *install, cwd=folder, **variables)
        report = next(folder.rglob("_build_report.txt")).read_text()
        if "cuda: built with nvcc 13.0" not in report or not list(folder.rglob("_cuda.*.so")):
            raise SystemExit(f"FAILED: expected the CUDA module, but got\n{report}")
        return report.splitlines()[-1]


def hiding_nvcc(empty_folder: Path) -> list[str]:
    """Return the start of a command that sees no toolkit, in a mount namespace of its own."""
    steps = ["unset CUDACXX CUDA_HOME CUDA_PATH PYDEVSYNC_BUILD"]
    for folder in os.get_exec_path():
        if compiler := shutil.which("nvcc", path=folder):
            steps.append(shlex.join(["mount", "--bind", os.devnull, compiler]))
    if os.path.isdir("/usr/local/cuda"):
        steps.append(shlex.join(["mount", "--bind", str(empty_folder), "/usr/local/cuda"]))
    script = " && ".join([*steps, 'exec "$@"'])
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


def main() -> None:
    def sdist() -> str:
        return release.artefact("*.tar.gz").as_uri()

    checks = {
        "sdist": lambda: release.main_job(sdist(), "cpu kernels: built"),
        "wheel": lambda: release.main_job(release.artefact("*.whl").as_uri(), "cpu kernels: built"),
        "git": lambda: release.main_job(GIT_URL, "cpu kernels: built"),
        "no-nvcc": lambda: release.main_job(sdist(), "cuda kernels: not built", CUDACXX="absent"),
        "no-toolkit": lambda: release.without_toolkit(),
        "no-compiler": lambda: release.main_job(sdist(), "no working C++ compiler", CXX="false"),
        "oldest": lambda: release.tests(OLDEST),
        "newest": lambda: release.tests(NEWEST),
        "toolkits": lambda: "; ".join(map(release.compiles, arguments.nvcc or ["nvcc"])),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=checks, help="may be repeated")
    parser.add_argument("--nvcc", action="append", help="each toolkit to compile with")
    arguments = parser.parse_args()
    os.environ["PIP_NO_CACHE_DIR"] = "1"  # a cached wheel would hide the build
    with tempfile.TemporaryDirectory() as work:
        release = Release(Path(work))
        for name in arguments.only or checks:
            print(f"{name}: ...", file=sys.stderr, flush=True)
            print(f"{name}: {checks[name]().strip()}", flush=True)


if __name__ == "__main__":
    main()
