"""Quantization configs: one small reader for each quantization tool's format."""

from typing import Any

from eightfold.checkpoint.formats import bitsandbytes, compressed_tensors, fbgemm, fp8, modelopt, quark
from eightfold.checkpoint.formats.scheme import Scheme
from eightfold.errors import EightfoldError, one_line

__all__ = ["READERS", "Scheme", "read_scheme"]

READERS = {
    "fp8": fp8.read,
    "compressed-tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "quark": quark.read,
    "fbgemm_fp8": fbgemm.read,
    bitsandbytes.METHOD: bitsandbytes.read,
}


def read_scheme(config: dict[str, Any], side_file: dict[str, Any] | None) -> Scheme:
    """`config` is config.json, and `side_file` is ModelOpt's hf_quant_config.json if there is one."""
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
            raise EightfoldError(
                f"Quantization format {method!r} is not supported. Eightfold reads {', '.join(READERS)}, "
                "and quantizes a 16-bit checkpoint itself with --quantization fp8."
            )
        return reader(found)
    except (AttributeError, TypeError) as error:  # such as a list where an object belongs
        raise EightfoldError(
            f"The checkpoint's quantization config is malformed: {one_line(error)}"
        ) from error
