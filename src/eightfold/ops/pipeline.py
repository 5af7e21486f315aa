"""A prepared module's chain, as steps with their arguments worked out at load.

The engine's chains run in CUDA graphs, so their time on the host does not count. A module's chain may run
eagerly for every token. Each of its links reads only the previous link's result, and perhaps the routes.
"""

from collections.abc import Callable
from typing import Any

import torch

from eightfold.dispatch.chain import Chain, Link
from eightfold.kernels.moe.router.op import Routes

Step = Callable[[Any, Any], Any]  # takes the result of the step before, and the routes or None

_UNREAD = torch.empty(0, device="meta")
_ANY_ROUTES = Routes(_UNREAD, _UNREAD, _UNREAD, _UNREAD)


def as_steps(chain: Chain) -> list[Step]:
    """The chain's plan must be settled."""
    return [_as_step(link) for link in chain.links()]


def _as_step(link: Link) -> Step:
    if link.stage is None or link.binding is None:
        function = link.run
        return lambda x, _: function(x)
    kernel = link.binding.run
    if "routes" not in link.inputs:
        fixed = link.stage.arguments(None)[1:]
        return lambda x, _: kernel(x, *fixed)

    # A grouped GEMM, whether fused or not, starts with the arguments of `grouped_linear`.
    _, weight, scale, block, _order, _starts, row_weights, *last = link.stage.arguments(None, _ANY_ROUTES)
    if row_weights is None:
        return lambda x, routes: kernel(x, weight, scale, block, routes.order, routes.starts, None, *last)
    return lambda x, routes: kernel(
        x, weight, scale, block, routes.order, routes.starts, routes.weights, *last
    )
