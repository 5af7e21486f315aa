"""How `sm90_norm_route.cu` shares out its work."""

from typing import NamedTuple, Self

from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.moe.router.op import RouteProblem

_LARGEST_CLUSTER = 8  # that every Hopper card can schedule


class Layout(NamedTuple):
    cluster: int  # blocks, which split the columns
    slice: int  # the columns of one block
    splits: int  # warps that share 16 experts and split the slice, where experts are few
    tokens: int  # of one cluster
    shared_memory: int

    @classmethod
    def of(cls, problem: RouteProblem) -> Self:
        most_tokens, groups = problem.tokens.high, problem.width // GROUP
        assert most_tokens is not None
        cluster = max(size for size in range(1, _LARGEST_CLUSTER + 1) if groups % size == 0)
        columns, experts = problem.width // cluster, cdiv(problem.experts, 32) * 32
        splits = {32: 4, 64: 2}.get(experts, 1)
        # Meeting in global memory costs more than a second tile of tokens. Once clusters must meet, they
        # share the tokens thinly, until they are so many that all reading the router costs more.
        tokens = 8 if most_tokens <= 8 or 16 < most_tokens <= 64 else 16
        normed = tokens * (2 * columns + 64)
        logits = 4 * cdiv(tokens, cluster) * cluster * splits * experts
        sort = 8 * tokens * problem.routing.top_k + 8 * cdiv(most_tokens, 32) * experts
        return cls(cluster, columns, splits, tokens, normed + logits + sort + 1024)
