"""Tests the collectives at start-up, because faulty peer access between GPUs silently gives wrong sums."""

import torch
from torch import Tensor

from eightfold.console import notice
from eightfold.engine.runner.graphs import Graphs
from eightfold.errors import EightfoldError, summarize
from eightfold.parallel import Group
from eightfold.parallel.control_plane import ConnectedControlPlane

_SIZES = (8, 2**16)  # elements for each rank; NCCL has different protocols for short and long messages


def check_collectives(
    control: ConnectedControlPlane, dtype: torch.dtype, device: torch.device, graphs: bool
) -> bool:
    """Returns whether CUDA graphs may still be used."""
    group = control.group
    seed = torch.ones((), dtype=torch.int64, device=device)
    with control.startup_watchdog():
        right_here = bool(_collectives_are_right(group, seed, dtype))
        if not all(control.exchange(right_here)):
            raise EightfoldError(
                "Collectives between the ranks give wrong results. On GPUs the usual cause is faulty peer "
                "access: try NCCL_P2P_DISABLE=1."
            )
        if not graphs or not group.capturable:
            return False
        captured: Graphs[None, Tensor] = Graphs()
        fault = None
        control.cleanups.append(captured.clear)
        try:
            captured.capture([None], lambda _: _collectives_are_right(group, seed, dtype))
        except Exception as error:
            fault = f"cannot be captured ({summarize(error)})"
        faults = control.exchange(fault)
        if not any(faults):
            seed += 1  # new inputs, so that a replay that did nothing cannot pass
            fault = None if captured.replay(None) else "give wrong results in a graph"
            faults = control.exchange(fault)
        captured.clear()
    reported = [fault for fault in faults if fault]
    if reported:
        notice(f"Running without CUDA graphs: collectives {reported[0]}.")
    return not reported


def _collectives_are_right(group: Group, seed: Tensor, dtype: torch.dtype) -> Tensor:
    """Runs every collective on small integers, whose sums are exact in any order. Returns a bool tensor."""
    matches = []
    for size in _SIZES:
        positions = torch.arange(group.size * size, device=seed.device)
        inputs = [((positions + seed) * (rank + 1) % 7 % 4).to(dtype) for rank in range(group.size)]
        own = inputs[group.rank]
        total = torch.stack(inputs).sum(0)
        gathered = torch.cat([x[:size] for x in inputs])
        scattered = total.chunk(group.size)[group.rank]
        pending_gather = group.start_all_gather(own[:size])
        pending_scatter = group.start_reduce_scatter(own.clone())
        results = [
            (pending_gather.wait(), gathered),
            (pending_scatter.wait(), scattered),
            (group.all_gather(own[:size]), gathered),
            (group.reduce_scatter(own.clone()), scattered),
            (group.all_reduce(own.clone()), total),
            (group.broadcast(own.clone()), inputs[0]),
        ]
        matches += [(result == expected).all() for result, expected in results]
    return torch.stack(matches).all()
