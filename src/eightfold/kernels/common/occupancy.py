"""How much shared memory lets two thread blocks share an SM, and how much keeps them apart."""

from eightfold.dispatch import Device

ALLOCATION_UNIT = 128  # shared memory is allocated in multiples of this many bytes

_RESERVED_BYTES = 1024  # shared memory that CUDA reserves for each thread block


def half_an_sm(device: Device) -> int:
    """The most shared memory with which two thread blocks fit in one SM."""
    return (device.shared_memory - _RESERVED_BYTES) // 2


def padding_to_own_an_sm(shared_memory: int, device: Device) -> int:
    """The extra shared memory with which no two of a kernel's thread blocks fit in one SM.

    Blocks that start early go wherever there is room, so two could share an SM while another stays idle.
    """
    return max(half_an_sm(device) + ALLOCATION_UNIT - shared_memory, 0)
