"""Counters by which the blocks of one launch learn which of them finished last.

Split kernels add their parts in that last block, in a fixed order: no second launch, and no
floating-point atomics, so a replay repeats an eager run bit for bit. The last block sets its counter back
to zero, so counters are cleared once and never again.
"""

import torch
from torch import Tensor

COUNTERS = 16_384  # the most tiles that one launch may split
_STREAMS = 64

_pools: dict[torch.device, Tensor] = {}
_by_stream: dict[tuple[torch.device, int], Tensor] = {}


def arrival_counters(device: torch.device) -> Tensor:
    """Zeroed int32 [COUNTERS]. Launches on different streams may overlap, so each stream has its own."""
    if device.type != "cuda":
        return _zeros(device)
    key = device, torch.cuda.current_stream(device).cuda_stream
    if key not in _by_stream:
        row = sum(owner == device for owner, _ in _by_stream)
        # Memory allocated during a capture belongs to that graph, and is not yet zero for anyone else.
        if row >= _STREAMS or (device not in _pools and torch.cuda.is_current_stream_capturing()):
            return _zeros(device)
        if device not in _pools:
            _pools[device] = _zeros(device, _STREAMS)
            torch.cuda.current_stream(device).synchronize()
        _by_stream[key] = _pools[device][row]
    return _by_stream[key]


def _zeros(device: torch.device, *rows: int) -> Tensor:
    return torch.zeros(*rows, COUNTERS, dtype=torch.int32, device=device)
