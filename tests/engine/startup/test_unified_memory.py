"""Page cache in a GPU's memory counts as free. The driver and Linux's files are stand-ins."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from cuda.bindings import driver

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.engine.startup import memory
from eightfold.engine.startup.memory import MemoryBudget

GIB = 2**30
NODE_MEMINFO = f"""\
Node 4 MemFree:        {10 * 2**20} kB
Node 4 Active(anon):   {5 * 2**20} kB
Node 4 Active(file):   {20 * 2**20} kB
Node 4 Inactive(file): {30 * 2**20} kB
"""


@pytest.mark.parametrize(
    ("integrated", "is_numa_node", "host_available", "expected"),
    [
        pytest.param(False, False, 400, 10, id="H100"),
        pytest.param(True, False, 70, 70, id="DGX Spark"),
        pytest.param(True, False, 400, 100, id="never more than the total"),
        pytest.param(False, True, 400, 60, id="GH200"),
    ],
)
def test_what_counts_as_free(integrated, is_numa_node, host_available, expected, monkeypatch, tmp_path):
    (tmp_path / "node4").mkdir()
    (tmp_path / "node4/meminfo").write_text(NODE_MEMINFO)
    attributes = {
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_NUMA_CONFIG: int(is_numa_node),
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_NUMA_ID: 4,
    }
    success = driver.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(memory, "_NUMA_NODES", tmp_path)
    monkeypatch.setattr(driver, "cuDeviceGetAttribute", lambda name, _: (success, attributes[name]))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=host_available * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * GIB, 100 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated)
    )

    options = EngineOptions(model="model", gpu_memory_utilization=1)
    budget = MemoryBudget(options, replace(absent_device("h100"), index=0))
    budget.count_free()
    assert budget.allowed == expected * GIB


def test_the_real_driver_answers(gpu, monkeypatch):
    if gpu.name.split()[1] not in ("H100", "H200"):
        pytest.skip("needs a card that is known to have memory of its own")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1, 100 * GIB))
    torch.cuda.init()
    assert memory.free_and_total(gpu) == (1, 100 * GIB)
