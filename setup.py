"""Runs the CMake build. Everything else about the package is in pyproject.toml."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from buildsystem import download, nvcc

ROOT = Path(__file__).resolve().parent
PACKAGED_NVCC_FAILED = nvcc.Obstacle(
    "the nvcc of NVIDIA's Python packages could not compile the kernels on this machine",
    "Reinstall with PYDEVSYNC_BUILD=cuda to see its errors. CUDAHOSTCXX chooses its C++ compiler.",
)


def make_cmake_options(obstacle: nvcc.Obstacle | None) -> list[str]:
    """Return the -D options that configure the build."""
    # Importing the package would import torch, which a build does not have.
    source_digest = runpy.run_path(str(ROOT / "pydevsync" / "_build_id.py"))["source_digest"]
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "PYDEVSYNC_BUILD": nvcc.build_choice(),
        "PYDEVSYNC_CPU_BUILD_ID": source_digest(ROOT / "csrc", "cpu"),
        "PYDEVSYNC_CUDA_BUILD_ID": source_digest(ROOT / "csrc", "cuda"),
    }
    if obstacle is not None:
        options["PYDEVSYNC_NO_NVCC_REASON"] = obstacle.reason
        options["PYDEVSYNC_NO_NVCC_FIX"] = obstacle.fix
    return [f"-D{name}={value}" for name, value in options.items()]


class CMakeBuild(build_ext):
    """Builds the native modules with CMake, which leaves out those that it has no compiler for."""

    def run(self) -> None:
        try:
            is_built = self.build_without_toolkit() if nvcc.lacks_toolkit() else self.run_cmake()
        finally:
            download.remove()
        if not is_built:
            sys.exit(
                "pydevsync: the kernels did not build; the reason is above. To choose what is "
                "built, set PYDEVSYNC_BUILD=none|cpu|cuda."
            )

    def build_without_toolkit(self) -> bool:
        """Build with the nvcc of NVIDIA's Python packages, or else without the CUDA kernels."""
        cuda_is_required = nvcc.build_choice() == "cuda"
        if not cuda_is_required:
            obstacle = nvcc.machine_obstacle()
            if obstacle is not None:
                return self.run_cmake(obstacle=obstacle)
        compiler = nvcc.packaged_nvcc(download.FOLDER)
        if compiler is None:
            return self.run_cmake(obstacle=download.why_missing())
        is_built = self.run_cmake(variables=nvcc.variables_for(compiler))
        if is_built or cuda_is_required:
            return is_built
        # The user did not choose this compiler, so its failure must not end the installation.
        return self.run_cmake(obstacle=PACKAGED_NVCC_FAILED)

    def remove_earlier_modules(self, package: Path) -> None:
        """Delete this interpreter's native modules, since this build may not replace both."""
        for name in ("_cpu", "_cuda"):
            (package / self.get_ext_filename(name)).unlink(missing_ok=True)

    def run_cmake(
        self, *, variables: dict[str, str] | None = None, obstacle: nvcc.Obstacle | None = None
    ) -> bool:
        """Configure, build and install. Return whether all three succeeded.

        Args:
            variables: Added to the environment.
            obstacle: What the build report is to say if CMake finds no usable nvcc.
        """
        package = Path(self.get_ext_fullpath("pydevsync._cpu")).resolve().parent
        self.remove_earlier_modules(package)
        options = make_cmake_options(obstacle)
        steps = [
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *options],
            ["--build", self.build_temp],
            ["--install", self.build_temp, "--strip", "--prefix", str(package)],
        ]
        environment = dict(os.environ)
        if variables is not None:
            environment |= variables
        for step in steps:
            if subprocess.run(["cmake", *step], env=environment, check=False).returncode != 0:
                return False
        return True


# The extension has no sources. It makes setuptools run CMakeBuild, and tag the wheel as native.
setup(ext_modules=[Extension("pydevsync._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
