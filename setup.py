"""Has CMake build the C++ core. The package's metadata is in setup.cfg."""

import hashlib
import os
import shutil
import subprocess
import sysconfig
from configparser import ConfigParser
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        headers = ";".join(sysconfig.get_path(name) for name in ("include", "platinclude"))
        folder = build_folder(headers)
        variables = {
            "CMAKE_BUILD_TYPE": "Release",
            # CMake would remember the Ninja of an earlier build, which pip has since deleted.
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja") or "ninja",
            "PYBIND11_HEADERS": pybind11.get_include(),
            "PYTHON_HEADERS": headers,
        }
        definitions = [f"-D{name}={value}" for name, value in variables.items()]
        subprocess.check_call(["cmake", "-S", "cpp", "-B", folder, "-G", "Ninja", *definitions])
        # The core compiles in four parts. Started together, they leave no processor idle.
        jobs = os.environ.get("SHOAL_BUILD_JOBS", "4")
        subprocess.check_call(["cmake", "--build", folder, "--parallel", jobs])
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "_core.so", target)


def build_folder(python_headers: str) -> Path:
    """A lasting folder for each set of the choices that CMake reads only on its first run."""
    toolchain = [os.environ.get(name) for name in ("CXX", "CXXFLAGS", "LDFLAGS")]
    choices = (os.getcwd(), python_headers, shutil.which("c++"), toolchain)
    return Path("build", f"core-{hashlib.sha256(repr(choices).encode()).hexdigest()[:8]}")


def packages() -> list[str]:
    """The packages of setup.cfg's `package_dir` and all below them; `find:` searches one folder."""
    config = ConfigParser()
    config.read("setup.cfg")
    names = []
    for line in config["options"]["package_dir"].strip().splitlines():
        top, folder = line.split(" = ")
        names += [top, *(f"{top}.{name}" for name in find_packages(folder))]
    return names


setup(
    packages=packages(),
    ext_modules=[Extension("shoal.runtime._core", sources=[])],
    cmdclass={"build_ext": BuildWithCMake},
)
