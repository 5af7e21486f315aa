"""`prepare`: holds the modules' trials in one batch, loads their kernels, and captures their graphs."""

from collections import defaultdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from eightfold.console import notice
from eightfold.dispatch import Draw, Plan
from eightfold.dispatch.chain import Chain
from eightfold.dispatch.on_demand import bind_together
from eightfold.dispatch.plan import REFERENCE, Binding
from eightfold.errors import EightfoldError, one_line
from eightfold.kernels.gemm.op import BUCKETS, bucket_index
from eightfold.ops.prepared import PreparedModule, Signature, signature

if TYPE_CHECKING:
    from eightfold.ops.replay import Replay

_MAX_REPLAYED_TOKENS = 64


def prepare(*models: nn.Module, graphs: bool = True) -> list[Plan]:
    """Chooses and tries the kernels of every `FP8Linear` and `FP8Experts` in `models`, for all token counts.

    With `graphs`, modules on an NVIDIA GPU get CUDA graphs that make their eager calls cheaper.
    Returns a plan for each device. `print(plan)` shows which kernel serves each shape.
    """
    for model in models:
        if not isinstance(model, nn.Module):
            raise EightfoldError(
                f"prepare takes modules, one in each argument, not a {type(model).__name__}."
            )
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
    if device.type == "cuda":
        # A kernel may read its weight while earlier kernels still run, so all writes must have ended.
        torch.cuda.synchronize(device)
    for module in modules:
        module.install(chains[module], plan)
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            _warm_up(chains, graphs and _can_replay_on(device))
    except BaseException:
        for module in modules:
            module.uninstall()
        raise
    _notice_fallbacks(plan)
    return plan


# A capture may allocate the random generator's tensors, which the user's captures must write to.
@torch.inference_mode(False)
@torch.no_grad()
def _warm_up(chains: dict[PreparedModule, list[Chain]], graphs: bool) -> None:
    # Modules of one kind have the same kernels and problems, so they differ only in their tensors' values.
    by_kind = defaultdict(list)
    for module, by_bucket in chains.items():
        by_kind[module.runs_user_code, *_bindings(*by_bucket)].append(module)
    for alike in by_kind.values():
        first = alike[0]
        _run_each_kernel_once(first, chains[first])
        if graphs and not first.runs_user_code:
            _share_graphs(alike, chains[first])


def _notice_fallbacks(plan: Plan) -> None:
    if plan.provisional:
        notice("Some trials could not be held, so other kernels serve. Calling prepare again repeats them.")
    if plan.device.is_gpu and any(binding.kernel.name == REFERENCE for binding in plan):
        hint = "" if plan.device.has_bf16 else " Its kernels need float16."
        notice(f"Some shapes have no kernel on {plan.device}, and run slowly in plain PyTorch.{hint}")


def _bindings(*chains: Chain) -> list[Binding]:
    return [link.binding for chain in chains for link in chain.links() if link.binding]


def _run_each_kernel_once(module: PreparedModule, chains: list[Chain]) -> None:
    """The trials ran in another process, so this one has yet to load the binaries."""
    draw = Draw(0, module.device)
    for bucket, chain in zip(BUCKETS, chains, strict=True):
        if not all(binding.is_last_resort for binding in _bindings(chain)):
            module.run_eagerly(*module.usual_inputs(bucket.low, draw)[0])


def _can_replay_on(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and find_spec("cuda") is not None


def _share_graphs(modules: list[PreparedModule], chains: list[Chain]) -> None:
    """Graphs only save time, so modules work without them."""
    try:
        # Graphs run on the default stream, so the inputs of their checks must be made there.
        with torch.cuda.stream(torch.cuda.default_stream()):
            replays = _checked_graphs(modules[0], modules[-1], chains)
    except RuntimeError as error:
        torch.cuda.synchronize()  # raises again if the error has ruined the context
        notice(f"{modules[0]} has no CUDA graphs, so its eager calls take longer: {one_line(error)}")
        return
    for module in modules:
        module.use_replays(replays)


def _checked_graphs(
    first: PreparedModule, last: PreparedModule, chains: list[Chain]
) -> dict[Signature, "Replay"]:
    """A graph for each usual call of few tokens. It is recorded on one module, and checked on the other."""
    draw = Draw(0, first.device)
    replays = {}
    for tokens in range(1, _MAX_REPLAYED_TOKENS + 1):
        bindings = _bindings(chains[bucket_index(tokens)])
        if any(binding.is_last_resort or not binding.capturable for binding in bindings):
            continue
        recorded_with = first.usual_inputs(tokens, draw)
        checked_with = last.usual_inputs(tokens, draw)
        for inputs, other_inputs in zip(recorded_with, checked_with, strict=True):
            replay = _record(first, inputs)
            if _matches_direct_launches(replay, last, other_inputs):
                replays[signature(tokens, inputs[1:])] = replay
    return replays


def _record(module: PreparedModule, inputs: tuple[Tensor, ...]) -> "Replay":
    from eightfold.ops.replay import recorder_of  # it needs NVIDIA's bindings

    module.run_eagerly(*inputs)  # whatever a kernel sets up on its first call stays out of the graph
    recorder = recorder_of(module.device.index)
    return recorder.record(lambda: module.run_eagerly(*inputs), [*inputs, *module.held_tensors()])


def _matches_direct_launches(replay: "Replay", module: PreparedModule, inputs: tuple[Tensor, ...]) -> bool:
    """Whether the graph, pointed at other tensors, gives the bits that direct launches give.

    It does not if a kernel keeps its own copy of a weight, or hides an address.
    """
    expected = module.run_eagerly(*inputs)
    result = torch.full_like(expected, torch.nan)
    tensors = [*inputs, *module.held_tensors(), result]
    if not replay.can_point_at(len(tensors)):
        return False
    replay.run(*map(Tensor.data_ptr, tensors))
    return torch.equal(result.view(torch.uint8), expected.view(torch.uint8))
