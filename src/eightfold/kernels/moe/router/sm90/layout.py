"""How `sm90_norm_route.cu` divides its work among thread blocks and warps."""

from typing import NamedTuple, Self

from eightfold.kernels.common.fp8 import GROUP, cdiv
from eightfold.kernels.moe.router.op import RouteProblem

_LARGEST_CLUSTER = 8  # the largest that every Hopper GPU can schedule


class Layout(NamedTuple):
    cluster: int  # thread blocks in a cluster, which split the columns
    slice: int  # columns per thread block
    splits: int  # with few experts, this many warps share 16 experts and split the slice
    tokens: int  # tokens per cluster
    shared_memory: int

    @classmethod
    def of(cls, problem: RouteProblem) -> Self:
        max_tokens = problem.tokens.high
        groups = problem.width // GROUP
        assert max_tokens is not None
        cluster = max(size for size in range(1, _LARGEST_CLUSTER + 1) if groups % size == 0)
        columns = problem.width // cluster
        experts = cdiv(problem.experts, 32) * 32
        splits = {32: 4, 64: 2}.get(experts, 1)
        # Synchronizing clusters through global memory costs more than a second tile of 8 tokens. Once several
        # clusters are needed anyway, each takes only 8, until so many read the router that 16 is faster.
        tokens = 8 if max_tokens <= 8 or 16 < max_tokens <= 64 else 16
        normed_bytes = tokens * (2 * columns + 64)
        logit_bytes = 4 * cdiv(tokens, cluster) * cluster * splits * experts
        sort_bytes = 8 * tokens * problem.routing.top_k + 8 * cdiv(max_tokens, 32) * experts
        return cls(cluster, columns, splits, tokens, normed_bytes + logit_bytes + sort_bytes + 1024)
