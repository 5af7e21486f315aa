"""Finds damage outside the FP8 modules, which Transformers would load with at most a warning.

`targets` maps the names of stored tensors to the keys of the model's state dict that they go to.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from eightfold.checkpoint.stored import SCALE_NAMES, require_finite
from eightfold.checkpoint.tensors import FLOATS, TensorFiles
from eightfold.errors import EightfoldError

_SCALE = re.compile(rf"((?P<module>.+)\.|(?P<fused>.+\.(gate_up|down)_proj)_)({'|'.join(SCALE_NAMES)})")


def refuse_stray_scales(files: TensorFiles, targets: dict[str, str], is_used: Callable[[str], bool]) -> None:
    """A scale that nothing reads belongs to a weight that was lost, or cast without being decoded."""
    for name in sorted(files.unclaimed - targets.keys()):
        if scale := _SCALE.fullmatch(name):
            weight = scale["fused"] or f"{scale['module']}.weight"
            if is_used(weight):
                header = files.headers.get(weight)
                state = f"{header.dtype}, not FP8" if header else "missing"
                raise EightfoldError(
                    f"Tensor {weight!r} is {state}, but has the scale {name!r}. The checkpoint is damaged."
                )


def refuse_missing(model: Any, loaded: set[str], excused: Iterable[str]) -> None:
    """The language model must be whole, but for keys that match a pattern in `excused`.

    Other parts, such as a classifier's new head, may be absent on purpose.
    """
    body = model.base_model if model.config.is_encoder_decoder else model.get_decoder()
    parts = body, model.get_output_embeddings()
    prefixes = tuple(f"{name}." if name else "" for name, module in model.named_modules() if module in parts)
    tied = model.all_tied_weights_keys
    sources = {tied.get(key, key) for key in loaded}
    patterns = [*excused, *(model._keys_to_ignore_on_load_missing or ())]
    for key in model.state_dict():
        is_missing = key.startswith(prefixes) and tied.get(key, key) not in sources
        if is_missing and not any(re.search(pattern, key) for pattern in patterns):
            raise EightfoldError(f"Tensor {key!r} is missing from the checkpoint.")


def refuse_not_finite(model: Any, files: TensorFiles, targets: dict[str, str]) -> None:
    buffers = dict(model.named_buffers())
    for name, key in targets.items():
        if files.headers[name].dtype in FLOATS:
            values = files.read(name)
            if key in buffers:  # it may be a clamp's infinite bound
                values = values.nan_to_num(nan=math.nan)
            require_finite(name, values)
