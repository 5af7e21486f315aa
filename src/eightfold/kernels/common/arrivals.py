"""Counters that tell the thread blocks of one launch which of them finished last.

In a split-K or split-KV kernel, that last block adds the partial results in a fixed order. This needs no
second launch and no floating-point atomics, so a graph replay matches an eager run bit for bit. The last
block also resets its counter, so the counters only have to be zeroed once.
"""

import torch
from torch import Tensor

from eightfold.dispatch.hardware.streams import current_stream

COUNTERS = 16_384  # the maximum number of tiles that one launch may split
_MAX_STREAMS = 64

_pools: dict[torch.device, Tensor] = {}
_by_stream: dict[tuple[torch.device, int], Tensor] = {}


def arrival_counters(device: torch.device) -> Tensor:
    """Zeroed int32 [COUNTERS]. Launches on different streams may overlap, so each stream has its own."""
    if device.type != "cuda":
        return _zeros(device)
    key = device, current_stream(device.index)
    if key not in _by_stream:
        row = sum(owner == device for owner, _ in _by_stream)
        # Memory allocated during a capture belongs to that graph, and is only zeroed when the graph runs.
        cannot_create_pool = device not in _pools and torch.cuda.is_current_stream_capturing()
        if row >= _MAX_STREAMS or cannot_create_pool:
            return _zeros(device)
        if device not in _pools:
            _pools[device] = _zeros(device, _MAX_STREAMS)
            torch.cuda.current_stream(device).synchronize()
        _by_stream[key] = _pools[device][row]
    return _by_stream[key]


def _zeros(device: torch.device, *rows: int) -> Tensor:
    return torch.zeros(*rows, COUNTERS, dtype=torch.int32, device=device)
