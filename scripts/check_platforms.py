"""Checks, from Linux on x86-64, what can be checked there of ARM and macOS.

"arm" cross-compiles the CPU kernels, and runs their tests under qemu-user with torch's ARM build.
It needs Debian's qemu-user, g++-aarch64-linux-gnu and mmdebstrap. "macos" compiles and links all
native sources but the CUDA module for Apple silicon, and runs nothing. Both need the "platforms"
extra of this package, and download what they need into build/platforms.
"""

import argparse
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "platforms"
TOOLS = Path(sysconfig.get_path("scripts"))

DEBIAN_SUITE = "bookworm"
DEBIAN_PYTHON = "3.11"
# Later releases for ARM come with gigabytes of CUDA libraries.
ARM_TORCH = "torch==2.10.0"
MACOS_TORCH = "torch==2.13.0"
TEST_PACKAGES = (
    *("numpy", "psutil", "ninja", "cmake", "pybind11"),
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis"),
)
KERNEL_TESTS = (
    "backends",
    "csrc/test_vector_math.py",
    "loss/test_loss_values.py",
    "loss/test_loss_inplace.py",
    "loss/test_token_statistics.py",
    "loss/test_divergence.py",
    "loss/test_linear_loss.py",
)


def run(*command: object, cwd: Path = ROOT) -> None:
    """Run a command, and end this program if it fails."""
    words = [str(word) for word in command]
    if subprocess.run(words, cwd=cwd, check=False).returncode:
        raise SystemExit(f"FAILED: {shlex.join(words)}")


def write_wrapper(path: Path, *command: object) -> Path:
    """Write a script that runs a command with its own arguments appended, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o755)
    return path


def install_wheels(folder: Path, platform: str, *requirements: str) -> None:
    """Unpack the wheels of another platform into a folder."""
    run(
        *(TOOLS / "uv", "pip", "install", "--quiet", "--only-binary=:all:", f"--target={folder}"),
        *(f"--python-platform={platform}", f"--python-version={DEBIAN_PYTHON}", *requirements),
    )


def build_with_cmake(folder: Path, **options: object) -> None:
    """Cross-compile the project's CMakeLists.txt in a folder."""
    source_digest = runpy.run_path(str(ROOT / "pydevsync" / "_build_id.py"))["source_digest"]
    options |= {
        "CMAKE_BUILD_TYPE": "Release",
        # With these two, CMake asks Python_EXECUTABLE for its headers, as in a native build.
        "CMAKE_POLICY_DEFAULT_CMP0190": "NEW",
        "CMAKE_CROSSCOMPILING_EMULATOR": "env",
        "CMAKE_MAKE_PROGRAM": TOOLS / "ninja",
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "PYDEVSYNC_CPU_BUILD_ID": source_digest(ROOT / "csrc", "cpu"),
    }
    defines = [f"-D{name}={value}" for name, value in options.items()]
    run(TOOLS / "cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *defines)
    run(TOOLS / "cmake", "--build", folder)


def arm_python(system: Path) -> Path:
    """Unpack Debian's Python for ARM with the tests' packages, and return a script that runs it."""
    interpreter = system / "usr" / "bin" / f"python{DEBIAN_PYTHON}"
    if not interpreter.exists():
        system.parent.mkdir(parents=True, exist_ok=True)
        packages = "--include=python3,libpython3-dev,libstdc++6"
        run("mmdebstrap", "--variant=extract", "--arch=arm64", packages, DEBIAN_SUITE, system)
    site_packages = system / "usr" / "lib" / "python3" / "dist-packages"
    install_wheels(site_packages, "aarch64-manylinux_2_28", ARM_TORCH, *TEST_PACKAGES)
    # Python takes its first argument for sys.executable, so its children go through qemu too.
    wrapper = interpreter.with_name("python-under-qemu")
    qemu = ("qemu-aarch64", "-cpu", "neoverse-n1", "-L", system)
    return write_wrapper(wrapper, *qemu, "-0", wrapper, interpreter)


def check_arm(pytest_arguments: Sequence[str]) -> None:
    """Build the CPU module for ARM, and run the kernels' tests on a copy of the package with it."""
    folder = WORK / "arm"
    system = folder / "system"
    python = arm_python(system)
    build_with_cmake(
        folder / "cmake",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
        CMAKE_CXX_FLAGS=f"-Werror -idirafter {shlex.quote(str(system / 'usr' / 'include'))}",
        Python_EXECUTABLE=python,
        PYDEVSYNC_BUILD="cpu",
    )

    copy = folder / "copy"
    shutil.rmtree(copy, ignore_errors=True)
    for name in ("pydevsync", "tests"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    run(TOOLS / "cmake", "--install", folder / "cmake", "--prefix", copy / "pydevsync")

    run(python, "-m", "pydevsync", "selftest", cwd=copy)
    selection = pytest_arguments or [f"tests/{path}" for path in KERNEL_TESTS]
    # Python is slow under qemu, so the back ends that are the same on x86-64 are left out.
    options = ("-q", "-n2", "--no-devices", "-k", "not reference and not portable")
    run(python, "-m", "pytest", *options, *selection, cwd=copy)


def check_macos() -> None:
    """Compile and link the CPU module, the emulator and both kinds of virtual device for macOS."""
    folder = WORK / "macos"
    zig = (sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos")
    compiler = write_wrapper(folder / "c++", *zig)
    # CMake links a module as a bundle, on which zig's linker crashes.
    link_as_library = folder / "link_as_library.cmake"
    link_as_library.write_text("set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)\n")
    for module in ("cpu", "emulator"):
        build_with_cmake(
            folder / module,
            CMAKE_SYSTEM_NAME="Darwin",
            CMAKE_SYSTEM_PROCESSOR="arm64",
            CMAKE_CXX_COMPILER=compiler,
            CMAKE_USER_MAKE_RULES_OVERRIDE=link_as_library,
            CMAKE_INSTALL_NAME_TOOL="true",  # a module needs none, but CMake asks for it
            Python_EXECUTABLE=sys.executable,  # it only supplies the headers
            PYDEVSYNC_BUILD=module,
        )

    os.environ["MACOSX_DEPLOYMENT_TARGET"] = "14.0"  # the oldest for which torch has a wheel
    install_wheels(folder / "site-packages", "aarch64-apple-darwin", "--no-deps", MACOS_TORCH)
    torch_folder = folder / "site-packages" / "torch"
    sources = sorted((ROOT / "pydevsync" / "testing" / "csrc").glob("*.cpp"))
    all_sources = folder / "virtual_devices.cpp"
    all_sources.write_text("".join(f'#include "{path}"\n' for path in sources))
    for kind, defines in {"virt": [], "cuda": ["-DPDS_CUDA"]}.items():
        run(
            *(compiler, "-std=c++20", "-shared", *defines, all_sources),
            "-Wno-inconsistent-missing-override",  # an older torch has less to override
            *("-isystem", torch_folder / "include", "-o", folder / f"{kind}.dylib"),
            *("-L", torch_folder / "lib", "-lc10", "-ltorch_cpu"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    platforms = parser.add_subparsers(dest="platform", required=True)
    arm = platforms.add_parser("arm")
    arm.add_argument("tests", nargs="*", help="tests to run in place of those of the kernels")
    platforms.add_parser("macos")
    arguments = parser.parse_args()
    if arguments.platform == "arm":
        check_arm(arguments.tests)
    else:
        check_macos()
    print(f"{arguments.platform}: passed")


if __name__ == "__main__":
    main()
