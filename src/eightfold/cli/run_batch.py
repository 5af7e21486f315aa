"""`eightfold run-batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from eightfold.cli.flags import with_engine_flags, with_request_flags
from eightfold.cli.serve import ServeCommand
from eightfold.config.engine_options import EngineOptions
from eightfold.config.rules import expand_home
from eightfold.errors import EightfoldError
from eightfold.server.options import BatchOptions


@with_engine_flags()
@with_request_flags
def run_batch(
    options: EngineOptions,
    server: BatchOptions,
    input_file: Annotated[str, typer.Option("--input-file", "-i", help="The requests, one on each line.")],
    output_file: Annotated[str, typer.Option("--output-file", "-o", help="Where the results go.")],
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the answers in the output file, and run only the rest.")
    ] = False,
) -> None:
    """Answer a file of requests in OpenAI's batch format, in place of `vllm run-batch`."""
    from eightfold.server import batch

    source = _local_path("--input-file", input_file)
    target = _local_path("--output-file", output_file)
    server.pass_hf_overrides_to(options)
    raise typer.Exit(batch.run_batch(options, server, source, target, resume))


class RunBatchCommand(ServeCommand):
    """Reads the same launch lines as `serve`."""

    def goes_on_with_blockers(self, values: dict[str, Any]) -> bool:
        return False


def _local_path(flag: str, given: str) -> Path:
    if "://" in given or not given:
        raise EightfoldError(f"{flag} must name a file on this machine. URLs are not supported.")
    return expand_home(given)
