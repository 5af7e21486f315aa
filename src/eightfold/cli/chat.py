"""`eightfold chat`."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from eightfold.cli.flags import with_engine_flags, with_sampling_flags
from eightfold.cli.streaming import ShowPlan, start_engine, stream
from eightfold.config.engine_options import EngineOptions
from eightfold.console import notice
from eightfold.errors import RequestError


@with_engine_flags()
@with_sampling_flags
def chat(
    options: EngineOptions,
    sampling: dict[str, Any],
    quick: Annotated[
        str | None, typer.Option("--quick", "-q", help="Send this one message and exit.")
    ] = None,
    system_prompt: Annotated[str | None, typer.Option(help="A system message to start with.")] = None,
    show_plan: ShowPlan = False,
) -> None:
    """Talk to a model, a line at a time. Ctrl-D ends the conversation."""
    from eightfold.text.chat import Conversation

    engine = start_engine(options, show_plan)
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    for line in _typed_lines() if quick is None else [quick]:
        question = {"role": "user", "content": line}
        try:
            answer = stream(engine, Conversation([*messages, question]), sampling)
        except RequestError as error:
            if quick is not None or not sys.stdin.isatty():
                raise
            notice(str(error))  # one bad message should not end the conversation
        else:
            messages += [question, {"role": "assistant", "content": answer}]


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line
