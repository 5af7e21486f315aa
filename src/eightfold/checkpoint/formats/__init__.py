"""Quantization configs: one small reader for each quantization tool's format."""

from itertools import product
from typing import Any

from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.formats import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fbgemm,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    quark,
)
from eightfold.checkpoint.formats.scheme import Scheme
from eightfold.console import notice
from eightfold.errors import EightfoldError, one_line

__all__ = ["READERS", "Scheme", "read_scheme", "side_config"]

READERS = {
    "fp8": fp8.read,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "quark": quark.read,
    "fbgemm_fp8": fbgemm.read,
    bitsandbytes.METHOD: bitsandbytes.read,
    "awq": awq.read,
    "gptq": gptq.read,
    mxfp4.METHOD: mxfp4.read,
}

# Some tools, or their older releases, keep the quantization config in a file of its own.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
# These side files have the same keys as config.json, which may hold only some of them.
_MERGED_METHODS = ("gptq", "awq")
_LAYOUT_KEYS = ("checkpoint_format", "format", "version")  # the tensors cannot show if the layout is wrong
_SYNONYMS = (_LAYOUT_KEYS, ("bits", "w_bit"), ("group_size", "q_group_size"))


def side_config(files: ModelFiles) -> dict[str, Any] | None:
    for name, method in _SIDE_FILES.items():
        if config := files.json(name):
            return {"quant_method": method} | config
    return None


def _method(config: dict[str, Any]) -> str | None:
    if config.get("quant_method") is not None:
        return str(config["quant_method"]).lower()
    if config.keys() & {"quantization", "quant_algo"}:
        return "modelopt"
    if config.keys() & {"load_in_4bit", "load_in_8bit"}:
        return bitsandbytes.METHOD
    return None


def _with_side_file(config: dict[str, Any], side_file: dict[str, Any]) -> dict[str, Any]:
    """The side file supplies the keys that config.json's quantization config lacks."""
    method = _method(side_file)
    if method not in _MERGED_METHODS or _method(config) not in (method, None):
        return config
    given = {key: value for key, value in config.items() if value is not None}
    for key, other_key in product(_LAYOUT_KEYS, repeat=2):
        other = side_file.get(other_key)
        if other and key in given and str(other).lower() != str(given[key]).lower():
            notice(
                f"{key} is {given[key]!r} in config.json, but {other!r} in the quantization tool's own file. "
                "Going by config.json; if that is wrong, so is the model's output."
            )
            break
    overruled = {key for keys in _SYNONYMS if given.keys() & keys for key in keys}
    return {key: value for key, value in side_file.items() if key not in overruled} | given


def read_scheme(config: dict[str, Any], side_file: dict[str, Any] | None) -> Scheme:
    """`config` is config.json, and `side_file` is from `side_config`."""
    try:
        found = config.get("quantization_config") or config.get("compression_config") or side_file
        if not found:
            return Scheme()
        if side_file:
            found = _with_side_file(found, side_file)
        method = _method(found)
        reader = READERS.get(str(method))
        if reader is None:
            cause = f"Quantization format {method!r} is not supported"
            if method is None:
                cause = "The checkpoint's quantization config has no quant_method"
            raise EightfoldError(
                f"{cause}. Eightfold reads {', '.join(READERS)}, "
                "and quantizes a 16-bit checkpoint itself with --quantization fp8."
            )
        return reader(found)
    except (AttributeError, TypeError) as error:  # such as a list where an object belongs
        raise EightfoldError(
            f"The checkpoint's quantization config is malformed: {one_line(error)}"
        ) from error
