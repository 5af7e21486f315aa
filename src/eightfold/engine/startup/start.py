"""From options to a runner that is ready to serve. Every rank goes through all of it."""

from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from eightfold.config.engine_options import EngineOptions
from eightfold.console import gib, notice, progress
from eightfold.dispatch import Device, Plan
from eightfold.dispatch.trial.judge import Trials
from eightfold.engine.distributed.agreement import SharedTrials, require_same_plan
from eightfold.engine.distributed.collective_check import check_collectives
from eightfold.engine.distributed.runner import SharedRunner
from eightfold.engine.runner.limits import Limits, resolve_limits
from eightfold.engine.runner.runner import Runner
from eightfold.engine.runner.step_buffer import LARGEST_GRAPH
from eightfold.engine.startup.canary.canary import Canary
from eightfold.engine.startup.canary.findings import Disagreement, Findings
from eightfold.engine.startup.memory import MemoryBudget
from eightfold.engine.startup.model_spec import ModelSpec
from eightfold.errors import EightfoldError, summarize
from eightfold.kernels.catalog import require_kernels
from eightfold.models.decoder import Decoder
from eightfold.parallel.control_plane import ConnectedControlPlane, ControlPlane


class Started(NamedTuple):
    runner: Runner
    plan: Plan
    limits: Limits
    pages: int


def start(spec: ModelSpec, options: EngineOptions, control: ControlPlane) -> Started:
    # Each machine has winners of its own, which could bind its ranks otherwise.
    spec, plan = replace(spec, group=control.group), new_plan(options, spec.device, tuned=options.nnodes == 1)
    limits = resolve_limits(options, spec.config, spec.device)
    budget = MemoryBudget(options, spec.device, control.ranks_on_device)
    model = _declare(spec, options, budget)
    # Before the weights load, while the trials have the memory to themselves.
    _settle_together(plan, model, limits, control)
    budget.count_free()
    budget.require_fit(model, spec.could_be_quantized)
    limits = limits._replace(context=min(control.exchange(budget.bound_context(model, limits).context)))
    try:
        graphs = model.device.is_gpu and options.compilation_config.graphs and not options.enforce_eager
        if isinstance(control, ConnectedControlPlane):  # before the weights, which can take long
            control.open()
            graphs = check_collectives(control, model.dtype, model.device.torch, graphs)
        title = f"Loading {gib(model.size)} of weights" + " on each rank" * (control.group.size > 1)
        with progress(title, len(model.blocks) + 1, show=control.group.rank == 0) as advance:
            model.load(limits.context, advance)
        control.exchange("loaded")
        return _assemble_until_sound(model, plan, limits, budget, options.seed, graphs, control)
    except torch.OutOfMemoryError as error:
        raise EightfoldError(
            f"{spec.device.name} ran out of memory at start-up, with {gib(model.size)} of weights. Try a "
            "lower --max-num-batched-tokens or --gpu-memory-utilization, and see what else is using the GPU."
        ) from error


def new_plan(options: EngineOptions, device: Device, *, tuned: bool = True) -> Plan:
    require_kernels(options.kernel)
    if ignored := options.compilation_config.ignored:
        notice(f"These compilation_config keys only steer vLLM's compiler: ignoring {', '.join(ignored)}.")
    return Plan(device, options.kernel, options.compilation_config.unfused, tuned=tuned)


def settle_plan(plan: Plan, model: Decoder, limits: Limits, trials: Trials | None = None) -> None:
    """Unless `trials` is given, the trial process is gone afterwards, and so is the memory that it held."""
    with nullcontext(trials) if trials else closing(Trials(plan.device)) as held:
        plan.settle(lambda plan: model.bind(plan, limits.tokens, limits.logit_rows), held)


def with_lora(model: Decoder, options: EngineOptions) -> Decoder:
    if options.enable_lora:
        model.add_lora(options.max_loras, options.max_lora_rank)
    return model


def _settle_together(plan: Plan, model: Decoder, limits: Limits, control: ControlPlane) -> None:
    """Rank 0 holds the trials, and the others take its verdicts."""
    if control.group.size == 1:
        settle_plan(plan, model, limits)
        return
    first = control.group.rank == 0
    verdicts: dict[str, Any] = {} if first else control.exchange(None)[0]
    with closing(SharedTrials(plan.device, verdicts, quiet=not first)) as trials:
        settle_plan(plan, model, limits, trials)
    if first:
        control.exchange(verdicts)
    require_same_plan(control, plan)


def _declare(spec: ModelSpec, options: EngineOptions, budget: MemoryBudget) -> Decoder:
    # First by the config alone, so that a model which cannot fit is not even downloaded.
    model = with_lora(spec.with_dummy_weights(options.seed), options)
    budget.require_fit(model, spec.could_be_quantized)
    if options.load_format != "dummy":
        model = with_lora(spec.with_stored_weights(), options)
        budget.require_fit(model, spec.could_be_quantized)
    return model


def _assemble_until_sound(
    model: Decoder,
    plan: Plan,
    limits: Limits,
    budget: MemoryBudget,
    seed: int,
    allow_graphs: bool,
    control: ControlPlane,
) -> Started:
    """Each round either passes the canary, or takes away a kernel or the graphs; so it ends."""
    while True:
        graphs, findings = all(control.exchange(allow_graphs and _capturable(plan))), Findings(plan, control)
        try:
            with control.watchdog(), findings.blaming_kernels():
                return _assemble(model, plan, limits, budget, seed, graphs, findings)
        except Disagreement as found:
            culprit, reason = found.culprit, str(found)
        if culprit is not None:
            plan.ban(culprit, f"canary: {reason}")
            notice(f"The canary set the {culprit.op.name} kernel {culprit.kernel.label!r} aside. It {reason}")
        elif graphs:
            allow_graphs = False
            notice(f"Running without CUDA graphs: the canary found that the model {reason}.")
        else:
            raise EightfoldError(
                f"Refusing to start: on the same input the model {reason}, and no kernel is to blame. "
                "The hardware may be at fault. Please report this with the output of `eightfold doctor`."
            )
        budget.release_unused()
        _settle_together(plan, model, limits, control)


def _assemble(
    model: Decoder,
    plan: Plan,
    limits: Limits,
    budget: MemoryBudget,
    seed: int,
    graphs: bool,
    findings: Findings,
) -> Started:
    control = findings.control
    runner = (
        SharedRunner(model, limits, seed, control)
        if isinstance(control, ConnectedControlPlane)
        else Runner(model, limits, seed)
    )
    pages = budget.count_pages(model, limits, budget.measure(runner.warm_up) if model.device.is_gpu else 0)
    findings.raise_if_any()
    pages = min(control.exchange(pages))
    limits = limits._replace(context=budget.fit_context(model, limits, pages))
    runner.allocate_cache(pages)
    if graphs:
        _capture(runner, findings)
    # With nothing but PyTorch's own CPU code bound, there is no second opinion to get.
    if any(control.exchange(model.device.is_gpu or any(binding.kernel.third_party for binding in plan))):
        Canary(runner, plan, limits, findings).run()
    return Started(runner, plan, limits, pages)


def _capture(runner: Runner, findings: Findings) -> None:
    try:
        runner.capture_graphs()
    except (Disagreement, torch.OutOfMemoryError):
        raise
    except Exception as error:
        findings.report(None, f"cannot be captured ({summarize(error)})")
    findings.raise_if_any()


def _capturable(plan: Plan) -> bool:
    in_graphs = (binding for binding in plan if binding.problem.tokens.low <= LARGEST_GRAPH)
    blockers = sorted({f"{b.op.name} ({b.kernel.name})" for b in in_graphs if not b.capturable})
    if blockers:
        notice(f"Running without CUDA graphs, which cannot capture {', '.join(blockers)}.")
    return not blockers
