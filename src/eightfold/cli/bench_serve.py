"""`eightfold bench serve`."""

import asyncio
from pathlib import Path

from eightfold.bench.serve.options import LIST_FLAGS, BenchOptions
from eightfold.cli.flags import with_flags
from eightfold.cli.parser import Command, Flag, looks_like_flag

BENCH_SERVE = "bench serve"


@with_flags("options", BenchOptions)
def bench_serve(options: BenchOptions) -> None:
    """Measure a running OpenAI-style server, in place of `vllm bench serve`."""
    from eightfold.bench.serve.run import run

    asyncio.run(run(options))


class BenchServeCommand(Command):
    def takes(self, flag: Flag, argument: str) -> bool:
        return not looks_like_flag(argument) and (not flag.values or flag.name in LIST_FLAGS)


def join_command_name(arguments: list[str]) -> list[str]:
    """`bench serve` is one command of two words, unless `serve` is a model's folder for `bench MODEL`."""
    if arguments[:2] == BENCH_SERVE.split() and not Path("serve/config.json").exists():
        return [BENCH_SERVE, *arguments[2:]]
    return arguments
