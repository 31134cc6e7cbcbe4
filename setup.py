"""Builds the C++ core. The package's metadata is in setup.cfg."""

from configparser import ConfigParser
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import find_packages, setup


def core_files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("cpp").glob(pattern) if path.parent.name != "tests")


def packages() -> list[str]:
    """The packages of setup.cfg's `package_dir` and all below them; `find:` searches one folder."""
    config = ConfigParser()
    config.read("setup.cfg")
    names = []
    for line in config["options"]["package_dir"].strip().splitlines():
        top, folder = line.split(" = ")
        names += [top, *(f"{top}.{name}" for name in find_packages(folder))]
    return names


ParallelCompile("SHOAL_BUILD_JOBS").install()
setup(
    packages=packages(),
    ext_modules=[
        Pybind11Extension(
            "shoal.runtime._core",
            sources=core_files("*/*.cc"),
            depends=core_files("*/*.h"),
            include_dirs=["cpp"],
            cxx_std=20,
            # Fused multiply-add would make results depend on the processor.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno"],
        )
    ],
)
