"""A user's launch command, without the HTTP server."""

import shlex
import sys
from unittest import mock

import pytest

from eightfold import LLM
from eightfold.cli import main


def engine_of_serve(line):
    """An LLM with the options that `eightfold serve` takes from `line`."""
    with (
        mock.patch("eightfold.server.run.run") as run,
        mock.patch.object(sys, "argv", ["eightfold", "serve", *shlex.split(line)]),
        mock.patch("eightfold.console.log.handlers", []),
        pytest.raises(SystemExit),
    ):
        main()
    return LLM(**vars(run.call_args.args[0]))
