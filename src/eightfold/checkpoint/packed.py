"""Reads a 4-bit module's tensors, whichever way its quantization tool names and packs them."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.checkpoint.four_bit import FourBitModule
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.tensors import FLOATS, Header, TensorFiles
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8, cdiv
from eightfold.kernels.gemm.weight import E8M0, WeightFormat, scales_as_float

SYMMETRIC_ZERO_POINT = 8

_CODES_PER_WORD = {"I8": 1, "U8": 2, "I32": 8}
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
        """uint8 [rows, columns]. Only the words that hold them are read. I8 has one value in each byte."""
        words = stored.T if self.input_major != self.along_n else stored  # now packed along the last axis
        lines, span = (columns, rows) if self.along_n else (rows, columns)
        per_word = _CODES_PER_WORD[self.word]
        first_word, skipped = divmod(span.start, per_word)
        words = words[lines.start : lines.stop, first_word : cdiv(span.stop, per_word)]
        words = words.to(device, copy=True, memory_format=torch.contiguous_format)
        bytes_ = words.add_(self.added_to_words).view(torch.uint8)
        values = bytes_ if per_word == 1 else torch.stack((bytes_ & 0xF, bytes_ >> 4), dim=-1)
        values = values.view(len(lines), -1, per_word)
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


class ModuleTensors:
    """One module's tensors, by their names relative to it."""

    def __init__(self, files: TensorFiles, module: str) -> None:
        self._files = files
        self._module = module

    def name(self, suffix: str) -> str:
        return f"{self._module}.{suffix}"

    def has(self, suffix: str) -> bool:
        return self.name(suffix) in self._files.headers

    def claim(self, suffix: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Header:
        return self._files.claim(self.name(suffix), dtypes, shape)

    def claim_scalar(self, suffix: str) -> None:
        name = self.name(suffix)
        shape = self._files.claim(name, FLOATS).shape
        if math.prod(shape) != 1:
            raise EightfoldError(f"Tensor {name!r} has shape {[*shape]}, but should be a single scale.")

    def read(self, suffix: str) -> Tensor:
        return self._files.read(self.name(suffix))

    def read_scalar(self, suffix: str) -> Tensor:
        return self._files.read(self.name(suffix))


class FusedExpertTensors(ModuleTensors):
    """Expert `index` of `count`, where ModelOpt stacks them along a first axis. They share their scalars.

    The codes have the projection's own name, `down_proj`, and the scales are `down_proj_weight_scale`.
    """

    def __init__(self, files: TensorFiles, projection: str, count: int, index: int) -> None:
        super().__init__(files, projection)
        self._count = count
        self._index = index

    def name(self, suffix: str) -> str:
        return self._module if suffix == "weight" else f"{self._module}_{suffix}"

    def claim(self, suffix: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Header:
        return super().claim(suffix, dtypes, (self._count, *shape))

    def read(self, suffix: str) -> Tensor:
        return super().read(suffix)[self._index]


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
        tensors: ModuleTensors,
        size: tuple[int, int],
        packing: Packing,
        format: WeightFormat,
        reordered: bool,
        device: torch.device,
    ) -> None:
        self._tensors = tensors
        self._packing = packing
        self._device = device
        n, k = size
        self._groups = cdiv(k, format.group)

        codes = packing.codes
        tensors.claim(codes.name, (codes.word,), codes.shape(n, k))
        header = tensors.claim(packing.scales, scale_dtypes(format), packing.scale_shape(n, self._groups))
        self.format = replace(format, scale_dtype=_SCALE_DTYPES[header.dtype])
        if zeros := packing.zero_points:
            tensors.claim(zeros.name, (zeros.word,), zeros.shape(n, self._groups))
        if packing.global_scale:
            tensors.claim_scalar(packing.global_scale)
        if packing.shape and tensors.has(packing.shape):
            tensors.claim(packing.shape, ("I64", "I32"), (2,))
        if packing.group_index and (reordered or tensors.has(packing.group_index)):
            self.group_index = self._read_group_index(packing.group_index, k, reordered)

    def codes(self, shard: Shard) -> Tensor:
        return self._unpack(self._packing.codes, shard.rows, shard.columns)

    def scales(self, rows: range) -> Tensor:
        suffix = self._packing.scales
        stored = self._tensors.read(suffix)
        if self._packing.codes.input_major:
            stored = stored.T
        return checked_scales(self._tensors.name(suffix), stored[rows.start : rows.stop], self._device)

    def zero_points(self, rows: range) -> Tensor | None:
        zeros = self._packing.zero_points
        if zeros is None:
            return None
        values = self._unpack(zeros, rows, range(self._groups))
        if self.format.zero_points:
            return values
        if (values != SYMMETRIC_ZERO_POINT).any():
            name = self._tensors.name(zeros.name)
            raise EightfoldError(
                f"Tensor {name!r} holds zero points other than {SYMMETRIC_ZERO_POINT}, but the "
                "quantization config's sym is true or missing. Set it to false if the weights are "
                "asymmetric. Otherwise checkpoint_format is wrong: gptq and gptq_v2 differ by one."
            )
        return None

    def global_scale(self) -> float:
        suffix = self._packing.global_scale
        assert suffix is not None
        stored = self._tensors.read_scalar(suffix).float()
        scale = stored.reciprocal() if self._packing.global_scale_divides else stored
        # Only a weight of zeros has a scale of zero. A code's high bit is its sign.
        erases_weight = scale == 0 and (self._tensors.read(self._packing.codes.name) & 0x77).any()
        if erases_weight or not (stored.isfinite() and scale.isfinite() and scale >= 0):
            name = self._tensors.name(suffix)
            raise EightfoldError(f"Scale {name!r} is {stored.item()}. The checkpoint is damaged.")
        return scale.item()

    def _unpack(self, nibbles: Nibbles, rows: range, columns: range) -> Tensor:
        values = nibbles.unpack(self._tensors.read(nibbles.name), rows, columns, self._device)
        if nibbles.word == "I8" and values.max() > 0xF:
            name = self._tensors.name(nibbles.name)
            raise EightfoldError(f"Tensor {name!r} holds values that do not fit in the config's 4 bits.")
        return values

    def _read_group_index(self, suffix: str, k: int, reordered: bool) -> Tensor | None:
        name = self._tensors.name(suffix)
        self._tensors.claim(suffix, ("I32", "I64"), (k,))
        index = self._tensors.read(suffix).to(torch.int64, copy=True)
        if index.min() < 0 or index.max() >= self._groups:
            raise EightfoldError(
                f"Tensor {name!r} should hold groups from 0 to {self._groups - 1}. The checkpoint is damaged."
            )
        if index.bincount().max() > self.format.group:
            raise EightfoldError(
                f"Tensor {name!r} gives a group more than {self.format.group} inputs. "
                "The checkpoint is damaged."
            )
        is_shuffled = not torch.equal(index, torch.arange(k) // self.format.group)
        return index if reordered or is_shuffled else None
