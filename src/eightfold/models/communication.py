"""Where the ranks of a parallel model communicate.

With several ranks, the first GEMM of a mixer or an FFN has some of its weight's rows, and the last has the
matching columns. So each rank ends with one term of the result, and the terms must be summed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from eightfold.dispatch.chain import Call, Chain, Node, Section, rename
from eightfold.kernels.gemm.op import bucket_of
from eightfold.layers.linear import Linear
from eightfold.layers.mlp import GatedMLP
from eightfold.layers.sequence_parallel import Layer, Rows, SequenceParallel
from eightfold.layers.step import Phase, Step, StepKind
from eightfold.models.block import FFN, Mixer
from eightfold.parallel import Group


class AllReduce:
    """Tensor parallelism: every rank has every token, and gets all of each sum. It also serves one rank."""

    def __init__(self, group: Group) -> None:
        all_reduce = Call(lambda hidden: group.all_reduce(hidden), ("hidden",), ("hidden",))
        self._sum: list[Node] = [all_reduce] if group.communicates else []

    def kind_of(self, tokens: int, phase: Phase) -> StepKind:
        bucket = bucket_of(tokens)
        return StepKind(bucket, phase, piece_bucket=bucket)

    def after_embedding(self) -> list[Node]:
        return self._sum

    def all_tokens(self, source: str, result: str) -> list[Node]:
        return [rename(source, result)]

    def mixer(self, mixer: Mixer, kind: StepKind) -> list[Node]:
        projections = []
        for result, linear in _input_projections(mixer):
            projections += linear.nodes(kind.bucket, "normed", result)
        return [
            *projections,
            *mixer.nodes(kind),
            *mixer.o_proj.nodes(kind.bucket, "attended", "hidden"),
            *self._sum,
        ]

    def ffn(self, ffn: FFN, kind: StepKind) -> list[Node]:
        return [*ffn.nodes(kind.bucket), *self._sum]

    def after_last_norm(self) -> list[Node]:
        return []


class GatherScatter:
    """Sequence parallelism: a rank has the residual stream of only its own tokens.

    Tokens are gathered after each norm, and each sum is scattered. With `overlap`, they travel in pieces
    while the GEMMs work on other pieces.
    """

    def __init__(self, group: Group, overlap: bool) -> None:
        self._group = group
        self._overlap = overlap

    def kind_of(self, tokens: int, phase: Phase) -> StepKind:
        pieces = SequenceParallel(self._group, tokens, None, self._overlap)
        return StepKind(bucket_of(tokens), phase, pieces.bucket)

    def after_embedding(self) -> list[Node]:
        return [Call(self._start_step, ("hidden", "step"), ("hidden", "residual", "step"))]

    def all_tokens(self, source: str, result: str) -> list[Node]:
        return [_all_gather(source)._replace(outputs=(result,))]

    def mixer(self, mixer: Mixer, kind: StepKind) -> list[Node]:
        projections = []
        for result, linear in _input_projections(mixer):
            nodes = linear.nodes(kind.piece_bucket, "normed", result)
            projections.append(_in_pieces(SequenceParallel.all_gather_matmul, nodes, "normed", result))
        o_proj = mixer.o_proj.nodes(kind.piece_bucket, "attended", "hidden")
        return [
            *projections,
            *mixer.nodes(kind),
            _in_pieces(SequenceParallel.matmul_reduce_scatter, o_proj, "attended", "hidden"),
        ]

    def ffn(self, ffn: FFN, kind: StepKind) -> list[Node]:
        if isinstance(ffn, GatedMLP):
            transfer = SequenceParallel.all_gather_matmul_reduce_scatter
            return [_in_pieces(transfer, ffn.nodes(kind.piece_bucket), "normed", "hidden")]
        # MoE takes all tokens at once. An expert gets so few that reading its weights sets the pace.
        # So does a per-layer input, whose vectors are not cut into pieces.
        return [*map(_all_gather, ffn.inputs), *ffn.nodes(kind.bucket), _reduce_scatter("hidden")]

    def after_last_norm(self) -> list[Node]:
        return [_all_gather("normed")]

    def _start_step(self, embedded: Tensor, step: Step) -> tuple[Tensor, Tensor, Step]:
        pieces = SequenceParallel(self._group, len(embedded), step.adapters, self._overlap)
        hidden = pieces.reduce_scatter(embedded)
        return hidden, torch.zeros_like(hidden), step._replace(sequence_parallel=pieces)


def _input_projections(mixer: Mixer) -> list[tuple[str, Linear]]:
    """The small ones go first, so that the large one prefetches its weight while they run."""
    return [*mixer.side_projections.items(), ("qkv", mixer.qkv_proj)]


def _all_gather(name: str) -> Call:
    return Call(lambda rows, step: step.sequence_parallel.all_gather(rows), (name, "step"), (name,))


def _reduce_scatter(name: str) -> Call:
    return Call(lambda rows, step: step.sequence_parallel.reduce_scatter(rows), (name, "step"), (name,))


def _in_pieces(
    transfer: Callable[[SequenceParallel, Layer, Rows], Tensor], nodes: list[Node], source: str, result: str
) -> Section:
    """Runs `nodes` on one piece of the step at a time, while `transfer` moves the others."""

    def drive(chain: Chain, x: Rows, step: Step) -> Tensor:
        def run_piece(piece: Rows, adapters: Tensor | None) -> Tensor:
            out: Tensor = chain(piece, step._replace(adapters=adapters))
            return out

        assert step.sequence_parallel is not None
        return transfer(step.sequence_parallel, run_piece, x)

    return Section(nodes, drive, (source, "step"), (result,))
