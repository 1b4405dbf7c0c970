"""setuptools' build backend, which also gets nvcc where the machine has no CUDA toolkit.

Installers ask for a build's requirements only when they isolate it. So nothing is downloaded under
``--no-build-isolation``, or for an sdist.
"""

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from buildsystem import download, nvcc

Settings = dict[str, str | list[str] | None] | None


def _provide_nvcc() -> list[str]:
    """Return the requirements that bring nvcc, or download it now if the build may go without."""
    if not nvcc.lacks_toolkit():
        return []
    if nvcc.build_choice() == "cuda":
        return [nvcc.REQUIREMENT]
    if nvcc.machine_obstacle() is None:
        download.download()
    return []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _provide_nvcc()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _provide_nvcc()
