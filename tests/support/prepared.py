"""Helpers for the prepared modules of `eightfold.ops`."""

from contextlib import contextmanager, nullcontext
from unittest import mock

from eightfold.dispatch import on_demand
from eightfold.ops import prepared, startup


@contextmanager
def on_kernels(device):
    """Inside, `prepare` binds for `device`, which may be the interpreter or an older GPU's code path."""
    find_device = on_demand.find_device

    def find(name):
        return device if name == str(device.torch) else find_device(name)

    # The interpreter has no binaries to load, and running every bucket once would take most of a test's time.
    no_loading = nullcontext() if device.is_gpu else mock.patch.object(startup, "_run_each_kernel_once")
    with mock.patch.object(on_demand, "find_device", find), no_loading:
        yield


def prepared_modules(model):
    return [module for module in model.modules() if isinstance(module, prepared.PreparedModule)]
