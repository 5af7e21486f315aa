"""Handing a kernel to our own trial process, be it from a package, a script or a notebook."""

import inspect
import io
import linecache
import site
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cloudpickle


def pack(value: Any) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(value)
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "JITFunction":
            # It holds locks and binaries, so it is made again from its function and that function's text.
            file = value.fn.__code__.co_filename
            options = {
                name: getattr(value, name) for name in ("do_not_specialize", "do_not_specialize_on_alignment")
            }
            return _rebuild_jit, (value.fn, file, linecache.getlines(file), options)
        if isinstance(value, FunctionType | type):
            self._copy_if_not_installed(value.__module__)
        return super().reducer_override(value)

    def _copy_if_not_installed(self, name: str) -> None:
        """Importing a user's own module again could start a second engine, or find another file."""
        module = sys.modules.get(name)
        file = getattr(module, "__file__", None)
        installed = (*site.getsitepackages(), site.getusersitepackages())
        ours_or_pythons = str(name).partition(".")[0] in {
            "eightfold",
            "torch",
            "triton",
            *sys.stdlib_module_names,
        }
        if not file or ours_or_pythons or file.startswith(installed):
            return
        if inspect.ismodule(module) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)


def _rebuild_jit(function: Callable[..., Any], file: str, lines: list[str], options: dict[str, Any]) -> Any:
    import triton

    linecache.cache[file] = sum(map(len, lines)), None, lines, file
    return triton.jit(function, **options)
