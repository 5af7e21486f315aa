"""`prepare`: holds the modules' trials in one batch, loads their kernels, and captures their graphs."""

from collections import defaultdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import nn

from eightfold.console import notice
from eightfold.dispatch import Plan
from eightfold.dispatch.chain import Chain
from eightfold.dispatch.on_demand import bind_together
from eightfold.dispatch.plan import REFERENCE
from eightfold.errors import EightfoldError
from eightfold.kernels.gemm.op import BUCKETS, buckets_up_to
from eightfold.ops.prepared import PreparedModule

if TYPE_CHECKING:
    from eightfold.ops.replay import Replay

_MAX_REPLAYED_TOKENS = 64


def prepare(*models: nn.Module, graphs: bool = True) -> list[Plan]:
    """Chooses and tries the kernels of every `FP8Linear` and `FP8Experts` in `models`, for all token counts.

    With `graphs`, each `FP8Linear` on an NVIDIA GPU captures CUDA graphs that make its eager calls cheaper.
    Returns a plan for each device. `print(plan)` shows which kernel serves each shape.
    """
    by_device = defaultdict(list)
    for module in nn.ModuleList(models).modules():
        if isinstance(module, PreparedModule):
            by_device[module.device].append(module)
    if not by_device:
        raise EightfoldError("There is no FP8Linear or FP8Experts to prepare.")
    plans = []
    for device, modules in by_device.items():
        if device.type not in ("cpu", "cuda"):
            raise EightfoldError(f"Only modules on a CPU or a GPU can be prepared, and some are on {device}.")
        # The caller's autocast must not change the types that are bound and captured.
        with torch.autocast(device.type, enabled=False):
            plans.append(_prepare_on(device, modules, graphs))
    return plans


def _prepare_on(device: torch.device, modules: list[PreparedModule], graphs: bool) -> Plan:
    chains: dict[PreparedModule, list[Chain]] = {}

    def bind_all(plan: Plan) -> None:
        chains.update({module: module.bind(plan) for module in modules})

    plan = bind_together(bind_all, device)
    with torch.cuda.device(device if device.type == "cuda" else -1), torch.no_grad():
        _run_each_kernel_once(chains)
        replays = {}
        if graphs and _can_replay_on(device):
            torch.cuda.synchronize()  # the weights are written, and this thread has a context
            replays = {
                module: _record(module, chains[module]) for module in modules if module.supports_graphs
            }
        if device.type == "cuda":
            # A kernel may read its weight while earlier kernels still run, so all writes must have ended.
            torch.cuda.synchronize()
    for module in modules:
        module.install(chains[module], plan, replays.get(module))
    _notice_fallbacks(plan)
    return plan


def _notice_fallbacks(plan: Plan) -> None:
    if plan.provisional:
        notice("Some trials could not be held, so other kernels serve. Calling prepare again repeats them.")
    if plan.device.is_gpu and any(binding.kernel.name == REFERENCE for binding in plan):
        hint = "" if plan.device.has_bf16 else " Its kernels need float16."
        notice(f"Some shapes have no kernel on {plan.device}, and run slowly in plain PyTorch.{hint}")


def _run_each_kernel_once(chains: dict[PreparedModule, list[Chain]]) -> None:
    """The trials ran in another process, so this one has yet to load the binaries."""
    loaded = set()
    for module, by_bucket in chains.items():
        for bucket, chain in zip(BUCKETS, by_bucket, strict=True):
            bindings = [link.binding for link in chain.links() if link.binding]
            if any(not binding.is_last_resort and binding not in loaded for binding in bindings):
                chain(*module.example_inputs(bucket.low))
                loaded.update(bindings)


def _can_replay_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and find_spec("cuda") is not None


def _record(module: PreparedModule, chains: list[Chain]) -> dict[int, "Replay"]:
    """The module's graphs by token count. All counts of a bucket share one, which has the most rows."""
    from eightfold.ops.replay import recorder_of  # it needs NVIDIA's bindings

    recorder = recorder_of(module.device.index)
    replays: dict[int, Replay] = {}
    for bucket, chain in zip(buckets_up_to(_MAX_REPLAYED_TOKENS), chains, strict=False):
        bindings = [link.binding for link in chain.links() if link.binding]
        if any(binding.is_last_resort or not binding.capturable for binding in bindings):
            continue
        assert bucket.high is not None
        # A capture may allocate the random generator's tensors, which the user's captures must write to.
        with torch.inference_mode(False), torch.no_grad():
            example = torch.zeros(bucket.high, module.in_features, dtype=module.dtype, device=module.device)
            replay = recorder.record(chain, example)
        replays |= dict.fromkeys(range(bucket.low, bucket.high + 1), replay)
    return replays
