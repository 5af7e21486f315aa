"""Prints an answer as it is generated."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eightfold.config.engine_options import EngineOptions
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import notice

if TYPE_CHECKING:
    from eightfold.engine.engine import Engine
    from eightfold.text.chat import Conversation

ShowPlan = Annotated[bool, typer.Option("--show-plan", help="Print the kernels in use.")]

# A model can be talked into writing escape sequences, and a terminal would obey them.
_CONTROLS = {code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def start_engine(options: EngineOptions, show_plan: bool) -> "Engine":
    from eightfold.engine.engine import Engine

    engine = Engine(options)
    if show_plan:
        print(engine.plan, file=sys.stderr)
    return engine


def stream(engine: "Engine", source: "str | Conversation", sampling: dict[str, Any]) -> str:
    """Prints the model's answer, and returns it. `sampling` has the sampling flags that the user gave."""
    from eightfold.text.prepare import prepare

    prompt = prepare(engine.facts, source)
    defaults: dict[str, Any] = {"max_tokens": 1024, **engine.spec.sampling_defaults}
    engine.add(0, prompt.token_ids, SamplingParams(**defaults | sampling))
    deltas = []
    for delta in engine.run():
        deltas.append(delta)
        print(delta.text.translate(_CONTROLS) if sys.stdout.isatty() else delta.text, end="", flush=True)
    print(flush=True)
    last = deltas[-1]
    if last.error:
        raise last.error
    if last.finish_reason == "length" and "max_tokens" not in sampling:
        tokens = sum(len(delta.token_ids) for delta in deltas)
        notice(f"Stopped after {tokens} tokens, at --max-tokens or the end of the context.")
    return "".join(delta.text for delta in deltas)
