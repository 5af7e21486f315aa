"""From options to a runner that is ready to serve."""

from typing import NamedTuple

import torch

from eightfold.console import gib, notice, progress
from eightfold.dispatch import Plan
from eightfold.engine.limits import Limits, resolve_limits
from eightfold.engine.memory import MemoryBudget
from eightfold.engine.model_spec import ModelSpec
from eightfold.engine.options import EngineOptions
from eightfold.engine.runner import Runner
from eightfold.errors import EightfoldError
from eightfold.models.decoder import Decoder


class Started(NamedTuple):
    runner: Runner
    plan: Plan
    limits: Limits
    pages: int


def start(spec: ModelSpec, options: EngineOptions) -> Started:
    limits = resolve_limits(options, spec.config, spec.device)
    budget = MemoryBudget(options, spec.device)
    model = _declare(spec, options, budget)
    plan = Plan(spec.device)
    model.bind(plan, limits.tokens, limits.logit_rows)
    try:
        with progress(f"Loading {gib(model.size)} of weights", spec.config.layers + 1) as advance:
            model.load(limits.context, advance)
        runner = Runner(model, limits, options.seed)
        pages = budget.count_pages(model, limits, budget.measure(runner.warm_up) if spec.device.is_gpu else 0)
        limits = limits._replace(context=budget.fit_context(model, limits, pages))
        runner.allocate_cache(pages)
        if spec.device.is_gpu and not options.enforce_eager and _capturable(plan):
            runner.capture_graphs()
    except torch.OutOfMemoryError as error:
        raise EightfoldError(
            f"{spec.device.name} ran out of memory at start-up, with {gib(model.size)} of weights. Try a "
            "lower --max-num-batched-tokens or --gpu-memory-utilization, and see what else is using the GPU."
        ) from error
    return Started(runner, plan, limits, pages)


def _declare(spec: ModelSpec, options: EngineOptions, budget: MemoryBudget) -> Decoder:
    can_quantize = spec.scheme.method is None and not spec.quantize_at_load
    # First by the config alone, so that a model which cannot fit is not even downloaded.
    model = spec.with_dummy_weights(options.seed)
    budget.require_fit(model, can_quantize)
    if options.load_format != "dummy":
        model = spec.with_stored_weights()
        budget.require_fit(model, can_quantize)
    return model


def _capturable(plan: Plan) -> bool:
    blockers = sorted({f"{b.op.name} ({b.kernel.name})" for b in plan if not b.kernel.capturable})
    if blockers:
        notice(f"Running without CUDA graphs, which cannot capture {', '.join(blockers)}.")
    return not blockers
