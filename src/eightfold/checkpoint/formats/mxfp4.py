"""`quant_method: mxfp4`, as gpt-oss ships it: each projection's experts are in one tensor."""

from typing import Any

import torch
from torch import Tensor

from eightfold.checkpoint.formats.module_list import EVERY_MODULE, read_modules
from eightfold.checkpoint.formats.scheme import MXFP4, Quantization, Rule, Scheme, ignoring
from eightfold.checkpoint.four_bit import FourBitModule
from eightfold.checkpoint.packed import Nibbles, checked_scales
from eightfold.checkpoint.shard import Shard
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.kernels.common.fp8 import cdiv

METHOD = "mxfp4"

_CODES = Nibbles("_blocks", word="U8")
_SCALES = "_scales"


def read(config: dict[str, Any]) -> Scheme:
    quantization = Quantization(MXFP4)
    rules = (
        ignoring(config.get("modules_to_not_convert")),
        Rule(read_modules("experts"), quantization),
        Rule(EVERY_MODULE, None),
    )
    return Scheme(METHOD, (quantization,), rules=rules, fuses_experts=True)


def has_experts(files: TensorFiles, name: str) -> bool:
    """`name` is the projection's, such as `experts.down_proj`."""
    return any(name + suffix in files.headers for suffix in (_CODES.name, _SCALES))


class Expert(FourBitModule):
    """Expert `index` of `count`, with an [n, k] weight. The constructor checks the tensors' headers."""

    format = MXFP4

    def __init__(
        self,
        files: TensorFiles,
        name: str,
        count: int,
        index: int,
        size: tuple[int, int],
        device: torch.device,
    ) -> None:
        self._files = files
        self._name = name
        self._index = index
        self._device = device
        n, k = size
        grid = count, n, cdiv(k, MXFP4.group)
        files.claim(name + _CODES.name, ("U8",), (*grid, MXFP4.group // 2))
        files.claim(name + _SCALES, ("U8",), grid)

    def codes(self, shard: Shard) -> Tensor:
        stored = self._files.read(self._name + _CODES.name)[self._index].flatten(1)
        return _CODES.unpack(stored, shard.rows, shard.columns, self._device)

    def scales(self, rows: range) -> Tensor:
        name = self._name + _SCALES
        return checked_scales(name, self._files.read(name)[self._index, rows.start : rows.stop], self._device)
