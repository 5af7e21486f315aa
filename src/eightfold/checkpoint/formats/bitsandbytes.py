"""`quant_method: bitsandbytes`, in 4 bits. It quantizes the flattened weight, so a block may span rows."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from eightfold.checkpoint.formats.scheme import Quantization, Scheme, ignoring, require
from eightfold.checkpoint.four_bit import shard_group_size
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.tensors import FLOATS, TensorFiles
from eightfold.checkpoint.weight import LazyWeight
from eightfold.errors import EightfoldError, one_line
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.four_bit.codes import BITSANDBYTES_TABLES, pack, unpack
from eightfold.kernels.gemm.weight import Weight, WeightFormat

METHOD = "bitsandbytes"
_USUAL_BLOCK = (1, 64)  # the block size is stored with each tensor, not in the config
_STATE = "quant_state.bitsandbytes__"
# Bytes per element of each dtype that `bnb_4bit_quant_storage` may name. The packed bytes do not vary.
_STORAGE_BYTES = {"U8": 1, "I8": 1, "BF16": 2, "F16": 2, "I16": 2, "F32": 4, "I32": 4}


def read(config: dict[str, Any]) -> Scheme:
    if config.get("load_in_8bit", config.get("_load_in_8bit")):
        raise EightfoldError(
            f"This {METHOD} checkpoint is 8-bit (load_in_8bit), which is not supported. "
            "Use its 4-bit version, or the 16-bit one with --quantization fp8."
        )
    kind = config.get("bnb_4bit_quant_type") or "fp4"
    require(METHOD, "bnb_4bit_quant_type", kind, *BITSANDBYTES_TABLES)
    rules = (ignoring(config.get("llm_int8_skip_modules")),)
    format = WeightFormat(_USUAL_BLOCK, BITSANDBYTES_TABLES[kind])
    return Scheme(METHOD, (Quantization(format),), rules=rules)


def has_tensors(files: TensorFiles, name: str) -> bool:
    return any(f"{name}.{part}" in files.headers for part in ("absmax", "quant_map"))


class Tensors:
    """One weight's tensors. The constructor checks their headers, and reads only the table and the state."""

    def __init__(self, files: TensorFiles, name: str, n: int, k: int) -> None:
        self._files = files
        self._name = name
        kind = next(
            (kind for kind in BITSANDBYTES_TABLES if f"{name}.{_STATE}{kind}" in files.headers), "nf4"
        )
        self._state_name = f"{name}.{_STATE}{kind}"
        self._state = self._read_state()
        shape = self._state.get("shape")
        if shape != [n, k]:
            raise EightfoldError(f"Tensor {name!r} has shape {shape}, but the config implies {[n, k]}.")
        header = files.claim(name, tuple(_STORAGE_BYTES))
        size = math.prod(header.shape) * _STORAGE_BYTES[header.dtype]
        if size != cdiv(n * k, 2):
            raise EightfoldError(
                f"Tensor {name!r} has {size} bytes, which is not 4 bits for each of {[n, k]}."
            )

        self._blocksize = self._positive_int("blocksize")
        blocks = cdiv(n * k, self._blocksize)
        self._nested_blocksize = None  # set if the scales are themselves quantized (double quantization)
        if "nested_blocksize" in self._state:
            self._nested_blocksize = self._positive_int("nested_blocksize")
        files.claim(f"{name}.absmax", ("U8",) if self._nested_blocksize else FLOATS, (blocks,))
        if self._nested_blocksize:
            files.claim(f"{name}.nested_absmax", FLOATS, (cdiv(blocks, self._nested_blocksize),))
            files.claim(f"{name}.nested_quant_map", FLOATS, (256,))
            if not isinstance(self._state.get("nested_offset"), int | float):
                raise EightfoldError(f"{self._state_name!r} has no nested_offset. The checkpoint is damaged.")
        files.claim(f"{name}.quant_map", FLOATS, (16,))
        self._table = tuple(self._read_part("quant_map").tolist())
        if not all(map(math.isfinite, self._table)):
            raise EightfoldError(f"Tensor '{name}.quant_map' is not finite. The checkpoint is damaged.")

    def lazy(self, shard: Shard, device: torch.device) -> LazyWeight:
        group = shard_group_size(shard, self._blocksize)
        format = WeightFormat((1, group), self._table)

        def read() -> Weight:
            codes = self._codes(shard).to(device, copy=True, memory_format=torch.contiguous_format)
            return Weight(format, codes, self._scales(shard, group).to(device))

        return LazyWeight(*shard.shape, format, read, weight_only=True)

    def _codes(self, shard: Shard) -> Tensor:
        stored = self._files.read(self._name).flatten().view(torch.uint8)
        n, k, rows, columns = shard
        if k % 2 == 0 and columns.start % 2 == 0:  # every row of the shard starts on a byte boundary
            return stored.view(n, -1)[rows.start : rows.stop, columns.start // 2 : cdiv(columns.stop, 2)]
        return pack(shard.cut(unpack(stored)[: n * k].view(n, k)))

    def _scales(self, shard: Shard, group: int) -> Tensor:
        """Undoes double quantization. That costs three bytes per block, and saves the kernels two loads."""
        row_starts = torch.arange(shard.rows.start, shard.rows.stop)[:, None] * shard.k
        group_starts = torch.arange(shard.columns.start, shard.columns.stop, group)
        blocks = (row_starts + group_starts) // self._blocksize
        scale = self._read_part("absmax")[blocks]
        if self._nested_blocksize:
            outer = self._read_part("nested_absmax")[blocks // self._nested_blocksize].float()
            table = self._read_part("nested_quant_map").float()
            scale = table[scale.int()] * outer + self._state["nested_offset"]
        if not scale.isfinite().all():
            raise EightfoldError(f"The scales of {self._name!r} are not finite. The checkpoint is damaged.")
        return scale.float()

    def _read_part(self, suffix: str) -> Tensor:
        return self._files.read(f"{self._name}.{suffix}")

    def _read_state(self) -> dict[str, Any]:
        self._files.claim(self._state_name, ("U8",))
        try:
            return dict(json.loads(self._files.read(self._state_name).numpy().tobytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise EightfoldError(f"{self._state_name!r} is not a JSON object: {one_line(error)}") from error

    def _positive_int(self, key: str) -> int:
        value = self._state.get(key)
        if not isinstance(value, int) or not 0 < value < 2**62:
            raise EightfoldError(f"{self._state_name!r} has {key} {value!r}, not a positive integer.")
        return value
