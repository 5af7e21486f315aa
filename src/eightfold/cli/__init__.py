"""The `eightfold` command. Its modules import the engine only when they run, so `--help` is instant."""

import io
import os
import sys

import typer

from eightfold.cli.bench import bench
from eightfold.cli.chat import chat
from eightfold.cli.doctor import doctor
from eightfold.cli.generate import generate
from eightfold.cli.parser import HELP_FLAGS, Command
from eightfold.cli.serve import ServeCommand, serve
from eightfold.cli.tune import tune
from eightfold.console import show_notices
from eightfold.errors import EightfoldError

app = typer.Typer(
    help="An LLM inference engine for FP8 checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": HELP_FLAGS},
)
app.command(cls=ServeCommand)(serve)
for command in (generate, chat, doctor, tune, bench):
    app.command(cls=Command)(command)


def _open_closed_streams() -> None:
    """If a standard stream was closed, the next socket would get its descriptor, and our output with it."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def main() -> None:
    _open_closed_streams()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Output that the terminal cannot encode is replaced. Undecodable input is rejected by the prompt's check.
    for stream, errors in ((sys.stdout, "replace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    show_notices()
    try:
        app(prog_name="eightfold")
    except EightfoldError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
