"""Takes work out of Triton's interpreter that has no bearing on any result."""

from dataclasses import replace
from types import SimpleNamespace

from triton.runtime import interpreter


def skip_idle_work():
    # It repeats all 32-bit arithmetic in 64 bits, for an assertion that it then leaves out.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of all types to look up one.
    convert, numpy_types = interpreter._get_np_dtype, {}

    def look_up(dtype):
        name = dtype.scalar.name
        if name not in numpy_types:
            numpy_types[name] = convert(dtype)
        return numpy_types[name]

    interpreter._get_np_dtype = look_up

    # At every call of a kernel or a helper, it searches `triton.language` for functions to replace.
    patch, patched = interpreter._patch_lang, set()

    def patch_for_good(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
