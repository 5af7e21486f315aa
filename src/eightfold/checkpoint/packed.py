"""Reads a 4-bit module's tensors, whichever way its quantization tool names and packs them."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.four_bit import FourBitModule
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.tensors import FLOATS, TensorFiles
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8, cdiv
from eightfold.kernels.gemm.weight import E8M0, WeightFormat, scales_as_float

SYMMETRIC_ZERO_POINT = 8

_CODES_PER_WORD = {"U8": 2, "I32": 8}
_SCALE_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": FP8,
    "U8": E8M0,
}


class Nibbles(NamedTuple):
    """A tensor of 4-bit values, with a row for each output. A word's first value is in its lowest bits."""

    name: str
    word: str = "I32"  # the dtype in the file
    input_major: bool = False  # it is stored transposed
    along_n: bool = False  # a word holds neighbouring outputs, not neighbouring inputs or groups
    places: tuple[int, ...] | None = None  # the nibble of each of a word's values, if they are not in order
    added_to_words: int = 0

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        per_word = _CODES_PER_WORD[self.word]
        shape = (cdiv(rows, per_word), columns) if self.along_n else (rows, cdiv(columns, per_word))
        return (shape[1], shape[0]) if self.input_major else shape

    def unpack(self, stored: Tensor, rows: range, columns: range, device: torch.device) -> Tensor:
        """uint8 [rows, columns]. Only the words that hold them are read."""
        words = stored.T if self.input_major != self.along_n else stored  # now packed along the last axis
        lines, span = (columns, rows) if self.along_n else (rows, columns)
        per_word = _CODES_PER_WORD[self.word]
        first_word, skipped = divmod(span.start, per_word)
        words = words[lines.start : lines.stop, first_word : cdiv(span.stop, per_word)]
        words = words.to(device, copy=True, memory_format=torch.contiguous_format)
        bytes_ = words.add_(self.added_to_words).view(torch.uint8)
        values = torch.stack((bytes_ & 0xF, bytes_ >> 4), dim=-1).view(len(lines), -1, per_word)
        if self.places:
            values = values[..., list(self.places)]
        values = values.flatten(1)[:, skipped : skipped + len(span)]
        return values.T if self.along_n else values


class Packing(NamedTuple):
    """The tensors of a 4-bit module. Names are relative to the module."""

    codes: Nibbles
    scales: str  # it is input-major if the codes are
    zero_points: Nibbles | None = None  # a symmetric format may store them too
    group_index: str | None = None  # only needed with activation order
    global_scale: str | None = None
    global_scale_divides: bool = False
    shape: str | None = None  # repeats [N, K], and may be absent

    def scale_shape(self, n: int, groups: int) -> tuple[int, int]:
        return (groups, n) if self.codes.input_major else (n, groups)


def scale_dtypes(format: WeightFormat) -> tuple[str, ...]:
    """The dtypes that a file may give this format's scales."""
    if format.is_integer:
        return FLOATS
    return tuple(name for name, dtype in _SCALE_DTYPES.items() if dtype == format.scale_dtype)


def checked_scales(name: str, stored: Tensor, device: torch.device) -> Tensor:
    scales = stored.to(device, copy=True)
    if not scales_as_float(scales).isfinite().all():
        raise EightfoldError(f"Scale {name!r} is not finite. The checkpoint is damaged.")
    return scales


class PackedModule(FourBitModule):
    """The constructor checks the tensors' headers, and reads only the group index.

    `reordered` is the config's word on activation order. A shuffled group index counts without it too.
    """

    def __init__(
        self,
        files: TensorFiles,
        module: str,
        size: tuple[int, int],
        packing: Packing,
        format: WeightFormat,
        reordered: bool,
        device: torch.device,
    ) -> None:
        self._files = files
        self._module = module
        self._packing = packing
        self._device = device
        n, k = size
        self._groups = cdiv(k, format.group)

        codes = packing.codes
        files.claim(self._name(codes.name), (codes.word,), codes.shape(n, k))
        grid = packing.scale_shape(n, self._groups)
        header = files.claim(self._name(packing.scales), scale_dtypes(format), grid)
        self.format = replace(format, scale_dtype=_SCALE_DTYPES[header.dtype])
        if zeros := packing.zero_points:
            files.claim(self._name(zeros.name), (zeros.word,), zeros.shape(n, self._groups))
        if packing.global_scale:
            name = self._name(packing.global_scale)
            shape = files.claim(name, FLOATS).shape
            if math.prod(shape) != 1:
                raise EightfoldError(f"Tensor {name!r} has shape {[*shape]}, but should be a single scale.")
        if packing.shape and self._name(packing.shape) in files.headers:
            files.claim(self._name(packing.shape), ("I64", "I32"), (2,))
        if packing.group_index and (reordered or self._name(packing.group_index) in files.headers):
            self.group_index = self._read_group_index(self._name(packing.group_index), k, reordered)

    def codes(self, shard: Shard) -> Tensor:
        codes = self._packing.codes
        return codes.unpack(self._read(codes.name), shard.rows, shard.columns, self._device)

    def scales(self, rows: range) -> Tensor:
        stored = self._read(self._packing.scales)
        if self._packing.codes.input_major:
            stored = stored.T
        return checked_scales(self._name(self._packing.scales), stored[rows.start : rows.stop], self._device)

    def zero_points(self, rows: range) -> Tensor | None:
        zeros = self._packing.zero_points
        if zeros is None:
            return None
        values = zeros.unpack(self._read(zeros.name), rows, range(self._groups), self._device)
        if self.format.zero_points:
            return values
        if (values != SYMMETRIC_ZERO_POINT).any():
            raise EightfoldError(
                f"Tensor {self._name(zeros.name)!r} holds zero points other than {SYMMETRIC_ZERO_POINT}, but "
                "the quantization config says that the weights are symmetric. It may describe another format."
            )
        return None

    def global_scale(self) -> float:
        name = self._packing.global_scale
        assert name is not None
        stored = self._read(name).float()
        scale = stored.reciprocal() if self._packing.global_scale_divides else stored
        if not (stored.isfinite() and scale.isfinite()):
            raise EightfoldError(f"Scale {self._name(name)!r} is {stored.item()}. The checkpoint is damaged.")
        return scale.item()

    def _read_group_index(self, name: str, k: int, reordered: bool) -> Tensor | None:
        self._files.claim(name, ("I32", "I64"), (k,))
        index = self._files.read(name).to(torch.int64, copy=True)
        if index.min() < 0 or index.max() >= self._groups:
            raise EightfoldError(
                f"Tensor {name!r} should hold groups from 0 to {self._groups - 1}. The checkpoint is damaged."
            )
        is_shuffled = not torch.equal(index, torch.arange(k) // self.format.group)
        return index if reordered or is_shuffled else None

    def _name(self, suffix: str) -> str:
        return f"{self._module}.{suffix}"

    def _read(self, suffix: str) -> Tensor:
        return self._files.read(self._name(suffix))
