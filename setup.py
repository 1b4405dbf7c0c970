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


class CMakeBuild(build_ext):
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
        is_required = nvcc.build_choice() == "cuda"
        if not is_required and (obstacle := nvcc.machine_obstacle()):
            return self.run_cmake(obstacle=obstacle)
        compiler = nvcc.packaged_nvcc(download.FOLDER)
        if compiler is None:
            return self.run_cmake(obstacle=download.why_missing())
        if self.run_cmake(variables=nvcc.variables_for(compiler)):
            return True
        # The user did not choose this compiler, so its failure must not end the installation.
        return not is_required and self.run_cmake(obstacle=PACKAGED_NVCC_FAILED)

    def run_cmake(
        self, *, variables: dict[str, str] | None = None, obstacle: nvcc.Obstacle | None = None
    ) -> bool:
        """Configure, build and install. Return whether all three succeeded.

        Args:
            variables: Added to the environment.
            obstacle: What the build report is to say if CMake finds no usable nvcc.
        """
        digest = runpy.run_path(str(ROOT / "pydevsync" / "_build_id.py"))["source_digest"]
        package = Path(self.get_ext_fullpath("pydevsync._cpu")).resolve().parent
        for earlier in [*package.glob("_cpu.*.so"), *package.glob("_cuda.*.so")]:
            if earlier.name.endswith(self.get_ext_filename("")):
                earlier.unlink()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PYDEVSYNC_BUILD": nvcc.build_choice(),
            "PYDEVSYNC_CPU_BUILD_ID": digest(ROOT / "csrc", "cpu"),
            "PYDEVSYNC_CUDA_BUILD_ID": digest(ROOT / "csrc", "cuda"),
        }
        if obstacle is not None:
            options["PYDEVSYNC_NO_NVCC_REASON"] = obstacle.reason
            options["PYDEVSYNC_NO_NVCC_FIX"] = obstacle.fix
        defines = [f"-D{name}={value}" for name, value in options.items()]
        steps = [
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *defines],
            ["--build", self.build_temp],
            ["--install", self.build_temp, "--strip", "--prefix", str(package)],
        ]
        environment = {**os.environ, **(variables or {})}
        for step in steps:
            if subprocess.run(["cmake", *step], env=environment, check=False).returncode:
                return False
        return True


setup(ext_modules=[Extension("pydevsync._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
