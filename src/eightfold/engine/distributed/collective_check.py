"""Collectives are tried before they are trusted, as kernels are. Faulty peer access gives wrong sums."""

import torch
from torch import Tensor

from eightfold.console import notice
from eightfold.engine.runner.graphs import Graphs
from eightfold.engine.runner.step_buffer import Shape
from eightfold.errors import EightfoldError, summarize
from eightfold.parallel import Group
from eightfold.parallel.control_plane import ConnectedControlPlane

_SIZES = (8, 2**16)  # for each rank; NCCL has one protocol for short messages and another for long
_ANY = Shape(0, 0, False)


def check_collectives(
    control: ConnectedControlPlane, dtype: torch.dtype, device: torch.device, graphs: bool
) -> bool:
    """Returns whether graphs may still be used."""
    group, seed = control.group, torch.ones((), dtype=torch.int64, device=device)
    with control.startup_watchdog():
        if not all(control.exchange(bool(_are_right(group, seed, dtype)))):
            raise EightfoldError(
                "Collectives between the ranks give wrong results. On GPUs the usual cause is faulty peer "
                "access: try NCCL_P2P_DISABLE=1."
            )
        if not graphs or not group.capturable:
            return False
        captured, fault = Graphs(), None
        control.cleanups.append(captured.clear)
        try:
            captured.capture([_ANY], lambda _: _are_right(group, seed, dtype))
        except Exception as error:
            fault = f"cannot be captured ({summarize(error)})"
        if not any(faults := control.exchange(fault)):
            seed += 1  # or a replay that did nothing would pass
            faults = control.exchange(None if captured.replay(_ANY) else "give wrong results in one")
        captured.clear()
    if any(faults):
        notice(f"Running without CUDA graphs: collectives {next(filter(None, faults))}.")
    return not any(faults)


def _are_right(group: Group, seed: Tensor, dtype: torch.dtype) -> Tensor:
    """The values are small integers, whose sums are exact in any order."""
    verdicts = []
    for size in _SIZES:
        places = torch.arange(group.size * size, device=seed.device)
        everyone = [((places + seed) * (rank + 1) % 7 % 4).to(dtype) for rank in range(group.size)]
        own, total = everyone[group.rank], torch.stack(everyone).sum(0)
        gathered, scattered = torch.cat([x[:size] for x in everyone]), total.chunk(group.size)[group.rank]
        overlapped = group.start_all_gather(own[:size]), group.start_reduce_scatter(own.clone())
        results = [
            (overlapped[0].wait(), gathered),
            (overlapped[1].wait(), scattered),
            (group.all_gather(own[:size]), gathered),
            (group.reduce_scatter(own.clone()), scattered),
            (group.all_reduce(own.clone()), total),
            (group.broadcast(own.clone()), everyone[0]),
        ]
        verdicts += [(result == expected).all() for result, expected in results]
    return torch.stack(verdicts).all()
