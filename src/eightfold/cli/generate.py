"""`eightfold generate`."""

from typing import Annotated, Any

import typer

from eightfold.cli.flags import with_engine_flags, with_sampling_flags
from eightfold.cli.streaming import ShowPlan, start_engine, stream
from eightfold.config.engine_options import EngineOptions


@with_engine_flags()
@with_sampling_flags
def generate(
    options: EngineOptions,
    sampling: dict[str, Any],
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    show_plan: ShowPlan = False,
) -> None:
    """Continue a text. To put a question to an instruction-tuned model, use `chat -q`."""
    engine = start_engine(options, show_plan)
    stream(engine, prompt, sampling)
