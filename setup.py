"""Runs the CMake build. Everything else about the package is in pyproject.toml."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        choice = os.environ.get("PYDEVSYNC_BUILD") or "auto"
        if choice not in ("auto", "none", "cpu", "cuda"):
            sys.exit(f"PYDEVSYNC_BUILD is {choice!r}, but must be none, cpu or cuda, or unset.")
        digest = runpy.run_path(str(ROOT / "pydevsync" / "_build_id.py"))["source_digest"]
        package = Path(self.get_ext_fullpath("pydevsync._cpu")).resolve().parent
        for earlier in [*package.glob("_cpu.*.so"), *package.glob("_cuda.*.so")]:
            if earlier.name.endswith(self.get_ext_filename("")):
                earlier.unlink()
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "PYDEVSYNC_BUILD": choice,
            "PYDEVSYNC_CPU_BUILD_ID": digest(ROOT / "csrc", "cpu"),
            "PYDEVSYNC_CUDA_BUILD_ID": digest(ROOT / "csrc", "cuda"),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        steps = [
            ["--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp, *defines],
            ["--build", self.build_temp],
            ["--install", self.build_temp, "--strip", "--prefix", str(package)],
        ]
        for step in steps:
            if subprocess.run(["cmake", *step], check=False).returncode:
                sys.exit(
                    "pydevsync: the kernels did not build; the reason is above. To choose what is "
                    "built, set PYDEVSYNC_BUILD=none|cpu|cuda."
                )


setup(ext_modules=[Extension("pydevsync._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
