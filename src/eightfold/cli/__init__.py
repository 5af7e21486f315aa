"""The `eightfold` command. Its modules import the engine only when they run, so `--help` is instant."""

import io
import os
import sys
from typing import Annotated, Any, NoReturn

import typer

import eightfold
from eightfold.cli.bench import bench
from eightfold.cli.bench_serve import BENCH_SERVE, BenchServeCommand, bench_serve, join_command_name
from eightfold.cli.chat import chat
from eightfold.cli.doctor import doctor
from eightfold.cli.generate import generate
from eightfold.cli.parser import HELP_FLAGS, Command
from eightfold.cli.run_batch import RunBatchCommand, run_batch
from eightfold.cli.serve import ServeCommand, serve
from eightfold.cli.tune import tune
from eightfold.console import show_notices
from eightfold.errors import EightfoldError

app = typer.Typer(
    help="An LLM inference engine for FP8 checkpoints.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": HELP_FLAGS},
)
app.command(cls=ServeCommand)(serve)
app.command(cls=RunBatchCommand)(run_batch)
for command in (generate, chat, doctor, tune, bench):
    app.command(cls=Command)(command)
app.command(BENCH_SERVE, cls=BenchServeCommand)(bench_serve)


# Click's UsageError, which Typer does not export, and which some versions of Typer have their own copy of.
_UsageError: Any = typer.BadParameter.__base__


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"eightfold {eightfold.__version__}")
        raise typer.Exit


@app.callback()
def _top_level_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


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
        arguments = join_command_name(sys.argv[1:]) or ["--help"]
        # Typer would print its own errors in another form.
        sys.exit(app(arguments, prog_name="eightfold", standalone_mode=False) or 0)
    except EightfoldError as error:
        _fail(str(error))
    except _UsageError as error:
        _fail(f"{error.format_message()} See --help.")
    except typer.Abort:
        sys.exit(1)
