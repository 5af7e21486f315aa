"""Pickles a kernel for a child process, whether it comes from a package, a script or a notebook."""

import inspect
import io
import linecache
import marshal
import pickle
import pkgutil
import site
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from eightfold.dispatch.registry import entry_point_packages, registered_kernels
from eightfold.errors import EightfoldError, summarize

_CACHED_FUNCTION = type(lru_cache(abs))


def pack(value: Any) -> bytes:
    """Pickles `value`, with the user's own modules by value.

    Importing such a module in the child could start a second engine, or find another file.
    The child imports them only if they hold something that cannot be pickled, such as a lock or a custom op.
    """
    try:
        return _pack(value, copy_modules=True)
    except Exception:
        return _pack(value, copy_modules=False)


def pack_registered_kernels() -> bytes:
    """For a child that runs an engine or a rank. These pickles must never go over the network."""
    kernels = registered_kernels()
    try:
        return pack(kernels) if kernels else b""
    except Exception as error:
        raise EightfoldError(
            f"A registered kernel cannot be handed to another process: {summarize(error)}. "
            "Define it, and its objections, in a module that can be imported."
        ) from error


def register_packed_kernels(packed: bytes) -> None:
    """The child's side of `pack_registered_kernels`."""
    if packed:
        registry = registered_kernels()
        for op_name, kernels in pickle.loads(packed).items():
            registry.setdefault(op_name, {}).update(kernels)


def is_installed(name: str) -> bool:
    """Whether a module is a library's, as opposed to a file of the user's own."""
    libraries = {"eightfold", "torch", "triton", *sys.stdlib_module_names, *entry_point_packages}
    if str(name).partition(".")[0] in libraries:
        return True
    if name not in sys.modules:  # its code was copied from the parent process
        return False
    file = getattr(sys.modules[name], "__file__", None)
    folders = (*site.getsitepackages(), site.getusersitepackages())
    return not file or file.startswith(folders)


def _pack(value: Any, copy_modules: bool) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, copy_modules)
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, copy_modules: bool) -> None:
        super().__init__(stream)
        self._copy_modules = copy_modules
        self.by_value: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # Triton reads a function's source, and cloudpickle may drop the name of the file that has it.
            return _rebuild_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if type(value).__name__ in ("JITFunction", "GluonJITFunction"):
            # It holds locks and binaries, so it is made again from its function.
            options = {
                name: getattr(value, name) for name in ("do_not_specialize", "do_not_specialize_on_alignment")
            }
            return _rebuild_jit, (type(value), value.fn, options)
        if isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            return pkgutil.resolve_name, (f"torch:ops.{value}",)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # torch.ops, torch.backends.cudnn
            return pkgutil.resolve_name, (value.__name__,)
        if isinstance(value, _CACHED_FUNCTION) and self._is_copied(value.__module__):
            return _rebuild_cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, FunctionType | type) and self._is_copied(value.__module__):
            module = sys.modules.get(value.__module__)
            if (
                inspect.ismodule(module)
                and value.__module__ not in cloudpickle.list_registry_pickle_by_value()
            ):
                cloudpickle.register_pickle_by_value(module)
                self.by_value.append(module)
        return super().reducer_override(value)

    def _is_copied(self, module: str) -> bool:
        return module == "__main__" or (self._copy_modules and not is_installed(module))


def _rebuild_code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code


def _rebuild_jit(kind: type, function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return kind(function, **options)


def _rebuild_cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)
