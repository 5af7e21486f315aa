"""Optional kernel libraries, such as DeepGEMM. One is imported only when a kernel of its own is built."""

import importlib
import importlib.util
import os
import shutil
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType

from eightfold.errors import summarize

_TOOLKIT_SETTINGS = ("CUDA_HOME", "CUDA_PATH")


class BrokenLibrary(Exception):
    """The library is installed, but importing it fails."""


@cache
def location(library: str) -> Path | None:
    """The package's `__init__.py`, or None if it is not installed."""
    spec = importlib.util.find_spec(library)
    return Path(spec.origin) if spec and spec.origin else None


def load(library: str) -> ModuleType:
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            return importlib.import_module(library)
    except (Exception, SystemExit) as error:
        raise BrokenLibrary(f"loading it raised {summarize(error)}") from error


def describe_version(library: str) -> str:
    origin = location(library)
    if origin is None:
        return "none"
    return ", ".join(dict.fromkeys(_wheel_versions(library, origin))) or f"unknown version in {origin.parent}"


def _wheel_versions(library: str, origin: Path) -> list[str]:
    wheels = metadata.distributions(path=[str(origin.parents[1])])
    return sorted(wheel.version for wheel in wheels if library in wheel.name.replace("-", "_"))


def version_facts(library: str) -> list[object]:
    """For a verdict's key: the library's version, and the CUDA toolkit with which it compiles.

    A copy or a source build may have no version of its own, so its top-level files count too.
    """
    origin = location(library)
    if origin is None:
        return []
    versions = _wheel_versions(library, origin)
    settings = [os.environ.get(name) for name in _TOOLKIT_SETTINGS]
    toolkits = [Path(folder) for folder in (*settings, "/usr/local/cuda") if folder]
    compilers = [Path(shutil.which("nvcc") or ""), *(toolkit / "bin/nvcc" for toolkit in toolkits)]
    files = [path for path in (*sorted(origin.parent.iterdir()), *compilers) if path.is_file()]
    return [versions, settings, [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]]
