"""Digests of source code, which change whenever its behaviour could: a kernel's, and the whole package's."""

import dis
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from eightfold.dispatch.libraries import version_facts
from eightfold.dispatch.op import Kernel
from eightfold.dispatch.trial.pickling import is_installed

_PACKAGE = Path(__file__).parents[2]
_SOURCE_SUFFIXES = {".py", ".cu", ".cuh", ".h", ".cpp", ".so", ".ptx", ".cubin", ".json", ".jinja"}
# These packages are not hashed: a verdict's key has their version, or does not depend on them.
_VERSIONED = {"torch", "triton", "numpy", "eightfold", *sys.stdlib_module_names} - {"__main__"}


def fingerprint(kernel: Kernel) -> str:
    digest = hashlib.sha256(_our_source())
    if kernel.library:
        digest.update(ascii(version_facts(kernel.library)).encode())
    if kernel.third_party:
        try:
            for fact in _facts(kernel.build, {}):
                digest.update(fact.encode(errors="backslashreplace") + b"\0")
        except Exception:  # part of it cannot be inspected, so no cached verdict may apply
            digest.update(os.urandom(16))
    return digest.hexdigest()


def release_digest(package: Path = _PACKAGE) -> str:
    """A digest of every source file's name and text, whatever the install path and the line endings."""
    files = {path.relative_to(package).as_posix(): path for path in _source_files(package)}
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        if "/." in f"/{name}":  # hidden files are left by editors and tools
            continue
        text = path.read_bytes().replace(b"\r\n", b"\n")
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(text).digest())
    return digest.hexdigest()


@cache
def _our_source() -> bytes:
    """A digest of all the kernels, with their helpers and tile rules, and of the trial code."""
    digest = hashlib.sha256()
    for package in ("kernels", "dispatch"):
        for path in _source_files(_PACKAGE / package):
            digest.update(path.read_bytes())
    return digest.digest()


def _source_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in _SOURCE_SUFFIXES and path.is_file())


def _facts(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    """Everything that `value` can reach: code, constants, and the files of the packages that it uses."""
    if isinstance(value, str | bytes | int | float | bool | None | Path | torch.dtype | torch.device):
        yield repr(value)
    elif id(value) not in seen:
        seen[id(value)] = value  # kept alive, so that its id is not reused
        yield type(value).__qualname__
        for part in _parts(value):
            yield from _facts(part, seen)


def _parts(value: Any) -> list[Any]:
    """The values that `value` refers to directly."""
    match value:
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(map(repr, value))
        case dict():
            return list(value.items())
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case CodeType():
            imports = [step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME"]
            return [value.co_code, value.co_consts, value.co_names, [_module_parts(name) for name in imports]]
        case FunctionType():
            return _function_parts(value)
        case ModuleType():
            namespace = {} if is_installed(value.__name__) else vars(value)
            code = [(name, member) for name, member in namespace.items() if _is_code(member)]
            return [*_module_parts(value.__name__), code]
        case property():
            return [value.fget]
        case staticmethod() | classmethod():
            return [value.__func__]
        case cached_property():
            return [value.func]
        case torch.Tensor():
            return [value.dtype, tuple(value.shape), repr(value.flatten()[:64].tolist())]
        case type():
            members = [] if _is_versioned(value.__module__) else [dict(vars(value)), value.__bases__]
            return [value.__qualname__, *members]
    module = type(value).__module__
    if module.startswith("triton") and hasattr(value, "fn"):
        # One of Triton's wrappers around a function. Its other attributes are caches.
        return [
            value.fn,
            *(getattr(value, name, None) for name in ("configs", "values", "do_not_specialize")),
        ]
    if _is_versioned(module) and not module.startswith(("triton", "types")):
        return [getattr(value, name, None) for name in ("__name__", "__wrapped__", "_init_fn")]
    return [type(value), getattr(value, "__dict__", None)]


def _is_code(value: Any) -> bool:
    """Whether a member of a user's module could be code or a constant imported from another file."""
    return isinstance(value, ModuleType | int | float) or callable(value)


def _function_parts(function: FunctionType) -> list[Any]:
    module = function.__globals__.get("__name__", "")
    cells = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    if _is_versioned(module):  # a decorator's wrapper, perhaps, with the user's function in a cell
        return [module, function.__qualname__, cells]
    used = [function.__globals__.get(name) for name in _global_names(function.__code__)]
    # A script's or a notebook's other lines say nothing about the kernel; a package's other files may.
    package = _module_parts(module) if "." in module or "__path__" in function.__globals__ else []
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used, package]


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _module_parts(name: str) -> list[Any]:
    try:
        top = None if _is_versioned(name) else importlib.util.find_spec(name.partition(".")[0])
    except ValueError:  # a script, or a module made in memory
        top = None
    if top is None:
        return [name]
    folders = top.submodule_search_locations or ()
    files = [path for folder in folders for path in _source_files(Path(folder))] or [Path(top.origin or "")]
    # Libraries run to gigabytes, so a file is represented by its size and modification time.
    return [name, *((path, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file())]


def _is_versioned(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _VERSIONED
