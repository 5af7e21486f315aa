"""How much of a GPU's memory is free, where the operating system may keep its page cache there too."""

import re
from pathlib import Path

import psutil
import torch

from eightfold.dispatch import Device

_NUMA_NODES = Path("/sys/devices/system/node")


def free_and_total(device: Device) -> tuple[int, int]:
    """In bytes. The driver counts page cache as used, although Linux gives it up on demand."""
    free, total = torch.cuda.mem_get_info(device.torch)
    node = _numa_node(device)
    if node is not None:
        # GH200, GB200: the GPU's memory is one NUMA node, and free memory on the others is of no use.
        free += _page_cache_on(node)
    elif torch.cuda.get_device_properties(device.torch).is_integrated:
        # DGX Spark, Jetson: the GPU and the host have one pool.
        free = max(free, psutil.virtual_memory().available)
    return min(free, total), total


def _numa_node(device: Device) -> int | None:
    """The NUMA node that consists of the GPU's memory. A card on PCIe has none."""
    if device.vendor != "nvidia":
        return None
    from cuda.bindings import driver

    attribute = driver.CUdevice_attribute
    error, config = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_NUMA_CONFIG, device.index)
    if error or config != driver.CUdeviceNumaConfig.CU_DEVICE_NUMA_CONFIG_NUMA_NODE:
        return None
    error, node = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_NUMA_ID, device.index)
    return None if error else int(node)


def _page_cache_on(node: int) -> int:
    try:
        meminfo = (_NUMA_NODES / f"node{node}" / "meminfo").read_text()
    except OSError:  # a container may hide it
        return 0
    kibibytes = re.findall(r"(?:Active|Inactive)\(file\):\s+(\d+) kB", meminfo)
    return 1024 * sum(map(int, kibibytes))
