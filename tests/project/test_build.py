"""Which nvcc an installation uses, and what it says when it has none.

The driver, nvcc and NVIDIA's packages are mocks. Nothing is fetched, and no kernel is compiled.
"""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
import setuptools

from pydevsync._backends import loading
from support import emulator
from support.paths import CASES, ROOT

sys.path.append(str(ROOT))

from buildsystem import backend, download, driver, nvcc

HOOKS = [backend.get_requires_for_build_wheel, backend.get_requires_for_build_editable]


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = CASES / "mock_driver.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def machine(monkeypatch, tmp_path, driver_folder):
    """Mock a machine with no toolkit, whose driver crashes. Return a function that repairs it.

    The function takes the driver's CUDA version, and two digits for each GPU's architecture.
    """
    for name in ("PYDEVSYNC_BUILD", "CUDACXX", "MOCK_CUDA_VERSION", "UV"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):  # the second is for tests on macOS
        monkeypatch.setenv(name, str(driver_folder), prepend=os.pathsep)
    monkeypatch.setattr(nvcc, "_toolkit_nvcc", lambda: None)
    monkeypatch.setattr(download, "FOLDER", tmp_path / "downloaded")

    def install_driver(version, gpus):
        monkeypatch.setenv("MOCK_CUDA_VERSION", str(version))
        monkeypatch.setenv("MOCK_GPUS", gpus)

    return install_driver


@pytest.fixture
def downloads(monkeypatch):
    """Return a list that gains each download that the hooks ask for. None is made."""
    calls = []
    monkeypatch.setattr(download, "download", lambda: calls.append("download"))
    for hook in HOOKS:
        monkeypatch.setattr(backend.build_meta, hook.__name__, lambda settings: [])
    return calls


@pytest.mark.slow
def test_the_driver_is_asked_for_its_version_and_each_gpu(machine):
    assert driver.find_driver() is None
    machine(12_080, "7090")
    assert driver.find_driver() == (12_080, [70, 90])


@pytest.mark.slow
@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("gpus", ["90", "75", "6190", ""])
def test_a_machine_that_can_run_the_kernels_downloads_nvcc(machine, downloads, hook, gpus):
    machine(13_000, gpus)
    assert hook() == []  # a requirement that an index lacks would end the installation
    assert downloads == ["download"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version_and_gpus", "reason", "fix"),
    [
        (None, "no NVIDIA driver", "PYDEVSYNC_BUILD=cuda"),
        ((12_080, "90"), "runs CUDA 12.8", "updating the driver"),
        ((13_000, "70"), "sm_70", "CUDAARCHS=70"),
        ((12_020, "6170"), "sm_70", "CUDA 12 toolkit"),
    ],
)
def test_any_other_machine_downloads_nothing(machine, downloads, version_and_gpus, reason, fix):
    if version_and_gpus is not None:
        machine(*version_and_gpus)
    assert backend.get_requires_for_build_wheel() == []
    assert downloads == []
    obstacle = nvcc.machine_obstacle()
    assert reason in obstacle.reason
    assert fix in obstacle.fix


@pytest.mark.slow
@pytest.mark.parametrize("hook", HOOKS)
def test_a_cuda_build_requires_nvcc_even_without_a_driver(machine, downloads, monkeypatch, hook):
    monkeypatch.setenv("PYDEVSYNC_BUILD", "cuda")
    assert hook() == [nvcc.REQUIREMENT]
    assert downloads == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"), [("PYDEVSYNC_BUILD", "cpu"), ("PYDEVSYNC_BUILD", "none"), ("CUDACXX", "own")]
)
def test_the_users_choice_stops_the_download(machine, downloads, monkeypatch, name, value):
    machine(13_000, "90")
    monkeypatch.setenv(name, value)
    assert backend.get_requires_for_build_wheel() == []
    assert downloads == []


def test_a_mac_is_not_told_to_build_for_cuda(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(nvcc, "find_driver", lambda: None)
    obstacle = nvcc.machine_obstacle()
    assert "macOS" in obstacle.reason
    assert "Reinstall" not in obstacle.fix


def test_a_wrong_choice(monkeypatch):
    monkeypatch.setenv("PYDEVSYNC_BUILD", "gpu")
    with pytest.raises(SystemExit, match="PYDEVSYNC_BUILD is 'gpu'"):
        nvcc.build_choice()


@pytest.mark.slow
@pytest.mark.parametrize(("release", "is_lacking"), [("12.0", False), ("11.8", True)])
def test_only_a_recent_toolkit_counts(monkeypatch, tmp_path, release, is_lacking):
    compiler = tmp_path / "bin" / "nvcc"
    compiler.parent.mkdir()
    compiler.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}'")
    compiler.chmod(0o755)
    monkeypatch.delenv("PYDEVSYNC_BUILD", raising=False)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert nvcc.lacks_toolkit() == is_lacking


def write_toolkit_wheel(folder):
    """Write a stand-in for NVIDIA's packages, whose nvcc is an empty file."""
    folder.mkdir()
    with zipfile.ZipFile(folder / "cuda_toolkit-13.0.0-py3-none-any.whl", "w") as wheel:
        info = "cuda_toolkit-13.0.0.dist-info"
        wheel.writestr("nvidia/cu13/bin/nvcc", "")
        wheel.writestr(
            f"{info}/METADATA", "Metadata-Version: 2.1\nName: cuda-toolkit\nVersion: 13.0.0\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.slow
@pytest.mark.parametrize("has_packages", [True, False])
def test_the_download_uses_the_installers_sources(machine, monkeypatch, tmp_path, has_packages):
    if has_packages:
        write_toolkit_wheel(tmp_path / "wheels")
    arguments = ["pip", "install", "--no-index", "-f", "wheels", "."]
    installer = download._Installer(arguments, working_directory=str(tmp_path))
    monkeypatch.setattr(download, "_inspect_installer", lambda: installer)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # even if the option were lost
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    download.download()
    assert (download.FOLDER / "nvidia" / "cu13" / "bin" / "nvcc").exists() == has_packages
    if not has_packages:
        assert "No matching distribution found for cuda-toolkit" in download.why_missing().reason


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("pip install -v -e . --no-deps", []),
        ("pip install -i a .", ["--index-url=a"]),
        ("pip install -ia --no-index .", ["--no-index", "--index-url=a"]),
        ("pip install --find-links=a -f b .", ["--find-links=a", "--find-links=b"]),
        ("uv pip install --offline --index a --index-strategy b .", ["--offline", "--index=a"]),
        ("python -i -m pip install .", []),
    ],
)
def test_the_options_that_are_passed_on(command_line, expected):
    assert download._index_options(command_line.split()) == expected


@pytest.fixture
def build_command(monkeypatch):
    """Return the class that setup.py declares for building the extension."""
    declared = {}
    monkeypatch.setattr(setuptools, "setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))
    return declared["cmdclass"]["build_ext"]


@pytest.fixture
def build(machine, build_command, monkeypatch):
    """Return a function that runs that command, and returns what each CMake run was given."""
    monkeypatch.setattr(sys, "path", [])  # where an installed nvcc would be found

    def run(*, nvcc_works=True):
        cmake_runs = []

        def run_cmake(variables=None, obstacle=None):
            uses_nvcc = variables is not None
            cmake_runs.append(variables if uses_nvcc else obstacle)
            return nvcc_works or not uses_nvcc

        command = object.__new__(build_command)
        command.run_cmake = run_cmake
        command.run()
        return cmake_runs

    return run


def test_a_build_removes_the_earlier_modules_of_its_own_python_only(build_command, tmp_path):
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    kept = {"_cpu.cpython-39-darwin.so", "_cpu.pyi"}
    for name in (f"_cpu{suffix}", f"_cuda{suffix}", *kept):
        (tmp_path / name).touch()
    extension = setuptools.Extension("pydevsync._cpu", sources=[])
    command = build_command(setuptools.Distribution({"ext_modules": [extension]}))
    command.ensure_finalized()
    command.remove_earlier_modules(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == kept


def place_nvcc(folder):
    compiler = folder / "nvidia" / "cu13" / "bin" / "nvcc"
    compiler.parent.mkdir(parents=True)
    compiler.touch()
    return compiler


@pytest.mark.slow
def test_the_downloaded_nvcc_is_used_and_then_deleted(machine, build, monkeypatch):
    machine(13_000, "90")
    monkeypatch.setenv("LIBRARY_PATH", "own")
    compiler = place_nvcc(download.FOLDER)
    libraries = compiler.parent.parent / "lib"
    assert build() == [{"CUDACXX": str(compiler), "LIBRARY_PATH": f"{libraries}:own"}]
    assert not download.FOLDER.exists()


@pytest.mark.slow
def test_without_isolation_only_an_installed_nvcc_is_used(machine, build, tmp_path):
    machine(13_000, "90")
    (obstacle,) = build()
    assert "--no-build-isolation" in obstacle.fix
    compiler = place_nvcc(tmp_path / "site-packages")
    sys.path.append(str(tmp_path / "site-packages"))
    (variables,) = build()
    assert variables["CUDACXX"] == str(compiler)


@pytest.mark.slow
def test_a_packaged_nvcc_that_fails_ends_only_a_cuda_build(machine, build, monkeypatch):
    machine(13_000, "90")
    place_nvcc(download.FOLDER)
    _, obstacle = build(nvcc_works=False)
    assert "could not compile" in obstacle.reason
    monkeypatch.setenv("PYDEVSYNC_BUILD", "cuda")
    place_nvcc(download.FOLDER)
    with pytest.raises(SystemExit, match="did not build"):
        build(nvcc_works=False)


@pytest.mark.slow
def test_the_obstacle_reaches_the_user(monkeypatch, tmp_path):
    """Its text passes through CMake, to which some characters of pip's messages are special."""
    emulator.run_cmake(
        *("-S", ROOT, "-B", tmp_path, "-G", "Ninja"),
        f"-DCMAKE_MAKE_PROGRAM={Path(emulator.ninja.BIN_DIR) / 'ninja'}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={emulator.pybind11.get_cmake_dir()}",
        "-DCMAKE_CUDA_COMPILER=NOTFOUND",
        '-DPYDEVSYNC_NO_NVCC_REASON=it said "a;b" \\q ${c} [d] at last',
        "-DPYDEVSYNC_NO_NVCC_FIX=Try 'e[f]==1.*'.",
    )
    monkeypatch.setattr(loading, "_PACKAGE", tmp_path)
    with pytest.raises(loading.KernelsUnavailable, match=r"and it said .*\[d\] at last") as caught:
        loading._module.__wrapped__("cuda")
    assert caught.value.fix == "Try 'e[f]==1.*'."


@pytest.mark.slow
def test_the_sdist_holds_the_build_backend_and_the_entry_point(tmp_path):
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "_pydevsync_command.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "buildsystem", tmp_path / "buildsystem")
    code = "from buildsystem import backend; backend.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    (sdist,) = (tmp_path / "dist").iterdir()
    with tarfile.open(sdist) as archive:
        archived = {name.partition("/")[2] for name in archive.getnames()}
    assert {f"buildsystem/{path.name}" for path in (ROOT / "buildsystem").glob("*.py")} <= archived
    assert "_pydevsync_command.py" in archived
