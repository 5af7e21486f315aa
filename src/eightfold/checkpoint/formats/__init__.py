"""Quantization configs: one small reader for each quantization tool's format."""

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


def side_config(files: ModelFiles) -> dict[str, Any] | None:
    for name, method in _SIDE_FILES.items():
        if config := files.json(name):
            return {"quant_method": method} | config
    return None


def read_scheme(config: dict[str, Any], side_file: dict[str, Any] | None) -> Scheme:
    """`config` is config.json, and `side_file` is from `side_config`."""
    try:
        found = config.get("quantization_config") or config.get("compression_config") or side_file
        if not found:
            return Scheme()
        method = found.get("quant_method")
        if method is None and found.keys() & {"quantization", "quant_algo"}:
            method = "modelopt"
        elif method is None and found.keys() & {"load_in_4bit", "load_in_8bit"}:
            method = bitsandbytes.METHOD
        reader = READERS.get(str(method).lower())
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
