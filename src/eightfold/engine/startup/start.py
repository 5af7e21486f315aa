"""From options to a runner that is ready to serve. Every rank goes through all of it.

1. Declare the model's tensors, and check that they fit. If memory is short, shrink the default step.
2. Settle the plan: bind kernels, and hold their trials.
3. Load the weights.
4. Measure the largest step, allocate the KV cache, capture CUDA graphs and run the canary. If the canary
   sets a kernel aside, settle the plan and do this step again.
"""

from collections.abc import Callable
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
from eightfold.engine.runner.limits import Limits, announce_smaller_steps, halve_defaults, resolve_limits
from eightfold.engine.runner.runner import Runner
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


def start(
    spec: ModelSpec,
    options: EngineOptions,
    control: ControlPlane,
    random_stream: int = 0,
    on_trials_done: Callable[[], object] | None = None,
) -> Started:
    sampling_seed = options.seed + random_stream * 2**64
    spec = replace(spec, group=control.group)
    # Tuned winners differ between machines, and would make their ranks bind different kernels.
    plan = new_plan(options, spec.device, tuned=options.nnodes == 1)
    usual = resolve_limits(options, spec.config, spec.device, spec.draft_lengths)
    budget = MemoryBudget(options, spec.device, control.ranks_on_device)
    model = _declare(spec, options)

    def limits_that_fit() -> Limits:
        halvings = max(control.exchange(budget.count_halvings(model, usual)))
        limits = halve_defaults(usual, options, halvings)
        budget.require_fit(model, limits, spec.could_be_quantized)
        return limits

    planned = limits_that_fit()
    # Before the weights load, while the trials have the memory to themselves.
    _settle_on_all_ranks(plan, model, planned, control)
    if on_trials_done:
        on_trials_done()
    budget.count_free()
    limits = limits_that_fit()
    if limits != planned:  # another program holds some of the memory
        _settle_on_all_ranks(plan, model, limits, control)
    announce_smaller_steps(usual, limits)
    contexts = control.exchange(budget.largest_possible_context(model, limits))
    limits = limits._replace(context=min(contexts))
    try:
        graphs = model.device.is_gpu and options.compilation_config.graphs and not options.enforce_eager
        if isinstance(control, ConnectedControlPlane):  # before the weights, so that a fault shows early
            control.open()
            graphs = check_collectives(control, model.dtype, model.device.torch, graphs)
        title = f"Loading {gib(model.size)} of weights"
        if control.group.size > 1:
            title += " on each rank"
        with progress(title, len(model.blocks) + 1, show=control.group.rank == 0) as advance:
            model.load(limits.context, advance)
        control.exchange("loaded")  # waits for the slowest rank
        return _build_runner_until_canary_passes(model, plan, limits, budget, sampling_seed, graphs, control)
    except torch.OutOfMemoryError as error:
        raise EightfoldError(
            f"{spec.device.name} ran out of memory at start-up, with {gib(model.size)} of weights. Try a "
            "lower --max-num-batched-tokens or --gpu-memory-utilization, and see what else is using the GPU."
        ) from error


def new_plan(options: EngineOptions, device: Device, *, tuned: bool = True) -> Plan:
    require_kernels(options.kernel)
    ignored = options.compilation_config.ignored
    if ignored:
        notice(f"These compilation_config keys only steer vLLM's compiler: ignoring {', '.join(ignored)}.")
    return Plan(device, options.kernel, options.compilation_config.unfused, tuned=tuned)


def settle_plan(plan: Plan, model: Decoder, limits: Limits, trials: Trials | None = None) -> None:
    """Unless the caller brings `trials`, the trial process ends here, and frees its GPU memory."""
    with nullcontext(trials) if trials else closing(Trials(plan.device)) as held:
        plan.settle(lambda plan: model.bind(plan, limits.tokens, limits.logit_rows), held)


def with_lora(model: Decoder, options: EngineOptions) -> Decoder:
    if options.enable_lora:
        model.add_lora(options.max_loras, options.max_lora_rank)
    return model


def _settle_on_all_ranks(plan: Plan, model: Decoder, limits: Limits, control: ControlPlane) -> None:
    """Rank 0 holds the trials, and the others take its verdicts."""
    if control.group.size == 1:
        settle_plan(plan, model, limits)
        return
    is_leader = control.group.rank == 0
    # The followers wait in this exchange until the leader joins it below.
    verdicts: dict[str, Any] = {} if is_leader else control.exchange(None)[0]
    with closing(SharedTrials(plan.device, verdicts, quiet=not is_leader)) as trials:
        settle_plan(plan, model, limits, trials)
    if is_leader:
        control.exchange(verdicts)
    require_same_plan(control, plan)


def _declare(spec: ModelSpec, options: EngineOptions) -> Decoder:
    """The preflight has checked the fit by the config, so a model that cannot fit is not even downloaded."""
    is_dummy = options.load_format == "dummy"
    return with_lora(
        spec.with_dummy_weights(options.seed) if is_dummy else spec.with_stored_weights(), options
    )


def _build_runner_until_canary_passes(
    model: Decoder,
    plan: Plan,
    limits: Limits,
    budget: MemoryBudget,
    seed: int,
    allow_graphs: bool,
    control: ControlPlane,
) -> Started:
    """Repeats until the canary passes. Each failure removes a kernel or the graphs, so the loop ends."""
    while True:
        graph_tokens = min(control.exchange(_capturable_tokens(plan, model, limits) if allow_graphs else 0))
        findings = Findings(plan, control)
        try:
            with control.watchdog(), findings.blaming_kernels():
                return _build_runner(model, plan, limits, budget, seed, graph_tokens, findings)
        except Disagreement as found:
            culprit = found.culprit
            reason = str(found)
        if culprit is not None:
            plan.ban(culprit, f"canary: {reason}")
            notice(f"The canary set the {culprit.op_name} kernel {culprit.kernel.label!r} aside. It {reason}")
        elif graph_tokens:
            allow_graphs = False
            notice(f"Running without CUDA graphs: the canary found that the model {reason}.")
        else:
            raise EightfoldError(
                f"Refusing to start: on the same input the model {reason}, and no kernel is to blame. "
                "The hardware may be at fault. Please report this with the output of `eightfold doctor`."
            )
        budget.release_unused()
        _settle_on_all_ranks(plan, model, limits, control)


def _build_runner(
    model: Decoder,
    plan: Plan,
    limits: Limits,
    budget: MemoryBudget,
    seed: int,
    graph_tokens: int,
    findings: Findings,
) -> Started:
    """Steps of up to `graph_tokens` get CUDA graphs."""
    control = findings.control
    if isinstance(control, ConnectedControlPlane):
        runner: Runner = SharedRunner(model, limits, seed, control)
    else:
        runner = Runner(model, limits, seed)
    step_bytes = budget.measure(runner.warm_up) if model.device.is_gpu else 0
    pages = budget.count_pages(model, limits, step_bytes)
    findings.raise_if_any()
    pages = [min(counts) for counts in zip(*control.exchange(pages), strict=True)]
    limits = limits._replace(context=budget.fit_context(model, limits, pages))
    runner.allocate_cache(pages)
    if graph_tokens:
        _capture(runner, graph_tokens, findings)
    # On a CPU the built-in kernels are the references, so only registered kernels leave anything to compare.
    needs_canary = model.device.is_gpu or any(binding.kernel.third_party for binding in plan)
    if any(control.exchange(needs_canary)):
        Canary(runner, plan, limits, findings).run()
        budget.release_unused()  # steps use the graphs' memory, and would never reuse the canary's
    return Started(runner, plan, limits)


def _capture(runner: Runner, most_tokens: int, findings: Findings) -> None:
    try:
        runner.capture_graphs(most_tokens)
    except (Disagreement, torch.OutOfMemoryError):
        raise
    except Exception as error:
        findings.report(None, f"cannot be captured ({summarize(error)})")
    findings.raise_if_any()


def _capturable_tokens(plan: Plan, model: Decoder, limits: Limits) -> int:
    """The largest step below every kernel that cannot be captured."""
    # A sampling kernel that cannot costs only those graphs of the head that use it.
    blockers = [binding for binding in plan if not binding.capturable and binding not in model.sampling]
    if not blockers:
        return limits.tokens
    tokens = min(binding.problem.tokens.low for binding in blockers) - 1
    names = sorted({f"{binding.op_name} ({binding.kernel.name})" for binding in blockers})
    steps = f" steps of more than {tokens} tokens" if tokens else ""
    notice(f"Running{steps} without CUDA graphs, which cannot capture {', '.join(names)}.")
    return tokens
