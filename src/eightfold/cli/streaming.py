"""Printing an answer as it is generated."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eightfold.config.engine_options import EngineOptions
from eightfold.config.sampling_params import SamplingParams
from eightfold.console import notice

if TYPE_CHECKING:
    from eightfold.api.prompts import Prompt
    from eightfold.engine.engine import Engine

ShowPlan = Annotated[bool, typer.Option("--show-plan", help="Print the kernels in use.")]

# A model can be talked into writing escape sequences, and a terminal would obey them.
_CONTROLS = {code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


def start_engine(options: EngineOptions, show_plan: bool) -> "Engine":
    from eightfold.engine.engine import Engine

    engine = Engine(options)
    if show_plan:
        print(engine.plan, file=sys.stderr)
    return engine


def stream(engine: "Engine", prompt: "Prompt", sampling: dict[str, Any]) -> str:
    """Returns the whole text."""
    defaults: dict[str, Any] = {"max_tokens": 1024, **engine.spec.sampling_defaults}
    params = SamplingParams(**defaults | sampling)
    request = engine.add(prompt.token_ids, params, prompt.text)
    (answer,), shown = request.output.outputs, 0
    while engine.busy:
        engine.step()
        new, shown = answer.text[shown:], len(answer.text)
        print(new.translate(_CONTROLS) if sys.stdout.isatty() else new, end="", flush=True)
    print(flush=True)
    if request.output.error:
        raise request.output.error
    if answer.finish_reason == "length" and "max_tokens" not in sampling:
        notice(f"Stopped after {len(answer.token_ids)} tokens, at --max-tokens or the end of the context.")
    return answer.text
