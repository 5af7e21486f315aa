"""The few private calls that the release's test needs. They may change with the source; that test may not."""

from eightfold.config.engine_options import EngineOptions
from eightfold.dispatch.hardware.cards import absent_device
from eightfold.dispatch.trial.verdicts import VerdictCache
from eightfold.dispatch.tuned import TunedTable
from eightfold.engine.runner.limits import resolve_limits
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import new_plan, with_lora


def plan_on(card, model, **keywords):
    """The plan for a card that is not here. Nothing is compiled or tried."""
    device = absent_device(card)
    options = EngineOptions(model=model, load_format="dummy", **keywords)
    spec = read_spec(options, device)
    limits = resolve_limits(options, spec.config, device)
    decoder = with_lora(spec.with_dummy_weights(), options)
    plan = new_plan(options, device)
    plan.settle(lambda plan: decoder.bind(plan, limits.tokens, limits.logit_rows), None)
    return plan


def stored_winners(plan):
    """The winner that the cache holds for each of the plan's problems that has one."""
    table = TunedTable()
    outcomes = [table.read(plan.device, binding.op, binding.problem) for binding in plan]
    return [outcome.winner for outcome in outcomes if outcome]


def stored_verdict(key):
    return VerdictCache().read(key)
