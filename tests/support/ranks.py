"""Ranks that are forked from a process that has imported torch. Each is still a process of its own."""

import json
import multiprocessing
import os
import subprocess
from contextlib import contextmanager
from unittest import mock

import psutil

from tests.support import forking


@contextmanager
def forked_ranks():
    """For engines on the CPU. Yields a list that gains each process that is started inside."""
    started = []

    def launch(command, *, stdin, env, **_):
        started.append(ForkedRank(stdin.read(), env))
        return started[-1]

    forking.start_server()
    launcher = mock.Mock(Popen=launch, TimeoutExpired=subprocess.TimeoutExpired)
    with mock.patch("eightfold.parallel.processes.subprocess", launcher):
        yield started


class ForkedRank(forking.ForkedChild):
    """As much of `subprocess.Popen` as `Processes` uses."""

    def __init__(self, given, environment):
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_serve, args=(given, environment), daemon=True)
        self._process.start()
        self.pid, self.returncode = self._process.pid, None

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode


def _serve(given, environment):
    import torch

    from eightfold.engine.distributed import worker as rank

    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    line, _, kernels = given.partition(b"\n")
    post = rank.RankArguments(*json.loads(line))._replace(parent=os.getppid())
    rank.main(f"{json.dumps(post)}\n".encode() + kernels)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
