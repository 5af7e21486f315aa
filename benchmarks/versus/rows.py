"""The problems, and who competes on each."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.versus.peers import (
    ATTENTION_PEERS,
    GEMM_PEERS,
    Attention,
    Gemm,
    Prepared,
    as_peers_quantize,
    marlin_int4,
)
from benchmarks.versus.report import NEXT, OURS
from eightfold import ops
from eightfold.checkpoint.formats.scheme import int4
from eightfold.dispatch import Binding, Device, Draw, Plan
from eightfold.dispatch.trial.compare import mismatch
from eightfold.kernels.attention.op import ATTENTION, AttentionProblem, inputs_for
from eightfold.kernels.common.fp8 import GROUP, Quantized, quantize
from eightfold.kernels.gemm.op import LINEAR, LinearProblem, bucket_of, linear
from eightfold.kernels.gemm.weight import WeightFormat
from eightfold.kernels.rowwise.op import QUANTIZE, QuantizeProblem

_BLOCK = 128, 128
_ACTIVATIONS = {"scaled_mm": "fp8", "fp8_linear": "either"}
# (N, K): DeepSeek-R1's at eight ranks, and Qwen3-8B's.
_DEEPSEEK = [(2112, 7168), (3072, 1536), (7168, 2048), (4608, 7168), (7168, 2304), (512, 7168), (7168, 256)]
_QWEN = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]
# (M, N, K) on which other engines' Hopper kernels have failed.
_ODD = [(1, 256, 128), (1, 16384, 1024), (33, 1024, 1024), (33, 8192, 128)]
# (N, K) of models that no tile rule was fitted to.
_UNSEEN = [
    (10240, 5120),  # Qwen3-32B
    (5120, 8192),
    (5376, 4096),  # Gemma 3 27B
    (3584, 18944),  # Qwen2.5-7B
    (2560, 4096),  # Qwen3-4B
    (19456, 2560),
    (1280, 8192),  # Llama 3 70B at eight ranks
    (8192, 1024),
]
_UNSEEN_TOKENS = (129, 200, 300, 420, 600, 1000, 1100, 1500, 2500, 5000, 8193)


class Entrant(NamedTuple):
    measure: str
    name: str
    prepare: Callable[[], Prepared]
    right_answers: Iterable[Tensor]  # it must give one of them


def _half(device: Device) -> torch.dtype:
    return torch.bfloat16 if device.has_bf16 else torch.float16


@dataclass(frozen=True)
class GemmRow:
    m: int
    n: int
    k: int
    suite: str = "gemm"

    def __str__(self) -> str:
        return f"{self.suite} {self.m}x{self.n}x{self.k}"

    def bind(self, plan: Plan) -> list[Binding]:
        """What `eightfold.ops` will bind, so that all trials can be held in one batch."""
        dtype, bindings = _half(plan.device), []
        for m in self._heights():
            shape = {"dtype": dtype, "tokens": bucket_of(m), "n": self.n, "k": self.k, "block": _BLOCK}
            forms = [_ACTIVATIONS[measure] for measure in self._measures(plan.device)]
            bindings += [plan.bind(LINEAR, LinearProblem(**shape, activations=form)) for form in forms]
            if "either" in forms and bindings[-1].kernel.takes_fp8:
                plan.bind(QUANTIZE, QuantizeProblem(dtype=dtype, width=self.k))
        return bindings

    def operands(self, device: Device, m: int) -> Gemm:
        draw = Draw(0, device.torch)
        weight = WeightFormat(_BLOCK).draw(self.n, self.k, _half(device), draw)
        x = draw.normal(m, self.k).to(_half(device))
        return Gemm(x, quantize(x, (1, GROUP)), weight.values, weight.scale)

    def entrants(self, plan: Plan) -> Iterator[Entrant]:
        device = plan.device
        peers = GEMM_PEERS if device.fp8 else {"Marlin": GEMM_PEERS["Marlin"]}
        if self.suite == "unseen":
            peers = {name: peer for name, peer in peers.items() if name.startswith("DeepGEMM")}
        for name, m in zip((OURS, NEXT), self._heights(), strict=False):
            gemm = self.operands(device, m)
            answers = _product(gemm, gemm.quantized), _product(gemm, gemm.x)
            for measure in self._measures(device):
                quantizes = measure == "fp8_linear"
                yield Entrant(measure, name, partial(_ours, gemm, quantizes), answers)
                for who, peer in peers.items() if self.suite != "odd" else ():
                    right = chain(answers, _with_their_rounding(gemm) if quantizes else ())
                    yield Entrant(measure, who, partial(peer, gemm, quantizes), right)

    def _measures(self, device: Device) -> list[str]:
        if not device.fp8:
            return ["fp8_linear"]
        return ["scaled_mm"] if self.suite == "unseen" else ["scaled_mm", "fp8_linear"]

    def _heights(self) -> list[int]:
        return [self.m, self.m + -self.m % 4] if self.suite == "odd" else [self.m]


def _product(gemm: Gemm, x: Tensor | Quantized) -> Tensor:
    return linear(x, gemm.weight, gemm.scale, _BLOCK, None, gemm.x.dtype)


def _with_their_rounding(gemm: Gemm) -> Iterator[Tensor]:
    """It counts only if their codes are within one of ours."""
    theirs = as_peers_quantize(gemm)
    if mismatch(theirs, gemm.quantized, tolerance=1e-5) is None:
        yield _product(gemm, theirs)


def _ours(gemm: Gemm, quantizes: bool) -> Prepared:
    multiply = partial(ops.fp8_linear, gemm.x) if quantizes else partial(ops.scaled_mm, *gemm.quantized)
    return lambda weight: multiply(weight, gemm.scale), (gemm.weight,)


@dataclass(frozen=True)
class Int4Row:
    """Symmetric INT4 in groups of 128, beside Marlin."""

    m: int
    n: int
    k: int
    suite: str = "int4"

    def __str__(self) -> str:
        return f"{self.suite} {self.m}x{self.n}x{self.k}"

    def bind(self, plan: Plan) -> list[Binding]:
        dtype = _half(plan.device)
        shape = {"tokens": bucket_of(self.m), "n": self.n, "k": self.k, **vars(int4(GROUP, True, dtype))}
        return [plan.bind(LINEAR, LinearProblem(dtype=dtype, **shape, activations="float"))]

    def entrants(self, plan: Plan) -> Iterator[Entrant]:
        (binding,) = self.bind(plan)
        x, weight, *rest = LINEAR.make_inputs(binding.problem, self.m, False, Draw(0, plan.device.torch))
        answers = (linear(x, weight, *rest),)

        def ours(codes: Tensor) -> Tensor:
            return binding.run(x, weight._replace(values=codes), *rest)

        yield Entrant("linear", OURS, lambda: (ours, (weight.values,)), answers)
        yield Entrant("linear", "Marlin", partial(marlin_int4, x, weight), answers)


@dataclass(frozen=True)
class AttentionRow:
    sequences: int
    length: int
    kv_heads: int
    suite: str  # "prefill" or "decode"
    heads: int = 32
    head_size: int = 128

    def __str__(self) -> str:
        return f"{self.suite} {self.sequences}x{self.length}, {self.heads}/{self.kv_heads} heads"

    def bind(self, plan: Plan) -> list[Binding]:
        shape = {"heads": self.heads, "kv_heads": self.kv_heads, "head_size": self.head_size}
        problem = AttentionProblem(dtype=_half(plan.device), **shape, decode_only=self.suite == "decode")
        return [plan.bind(ATTENTION, problem)]

    def entrants(self, plan: Plan) -> Iterator[Entrant]:
        (binding,), queries = self.bind(plan), 1 if self.suite == "decode" else self.length
        sequences, draw = [(queries, self.length)] * self.sequences, Draw(0, plan.device.torch)
        q, cache, *rest = inputs_for(binding.problem, sequences, draw)
        answers = (ATTENTION.reference(q, cache, *rest),)

        def ours(keys: Tensor, values: Tensor) -> Tensor:
            return binding.run(q, cache._replace(keys=keys, values=values), *rest)

        yield Entrant("attention", OURS, lambda: (ours, cache[:2]), answers)
        step = Attention(q, cache, *rest[:2], queries, self.length)
        for name, peer in ATTENTION_PEERS.items():
            yield Entrant("attention", name, partial(peer, step), answers)


Row = GemmRow | Int4Row | AttentionRow


def all_rows(device: Device) -> list[Row]:
    """A GPU with no FP8 instruction has only the weight-only rows, which Marlin is made for."""
    gemms = [
        *(GemmRow(m, *shape) for shape in _DEEPSEEK for m in (1, 72, 4096)),
        *(GemmRow(*problem) for problem in _ODD),
        *(GemmRow(m, *shape) for shape in _QWEN for m in (1, 16, 33, 128, 512, 4096)),
    ]
    if not device.fp8:
        int4_rows = [Int4Row(m, *shape) for shape in _QWEN for m in (1, 7, 16)]
        return [*(row for row in gemms if row.m <= 16), *int4_rows]
    odd = [*_ODD, *((m, *shape) for shape in _QWEN for m in (1, 33, 4095, 4097))]
    # The heads of Qwen3-8B and Qwen3-30B-A3B.
    prefill = [(2, 4096, 8), (2, 4096, 4), (16, 512, 8)]
    decode = [(1, 640, 8), (16, 640, 8), (64, 640, 8), (64, 640, 4), (1, 8192, 8), (64, 8192, 8)]
    return [
        *gemms,
        *(GemmRow(*problem, "odd") for problem in odd),
        *(GemmRow(m, *shape, "unseen") for shape in _UNSEEN for m in _UNSEEN_TOKENS),
        *(AttentionRow(*shape, "prefill") for shape in prefill),
        *(AttentionRow(*shape, "decode") for shape in decode),
    ]
