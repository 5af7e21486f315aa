"""Children that are forked from a process that has imported torch, which is most of the time to start one.

Each is still a process of its own, which has run no kernel and talks over the same connection.
"""

import multiprocessing
import os
import subprocess
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest import mock

import psutil
import torch

from eightfold import process

TRIAL_MODULE = "eightfold.dispatch.trial.child"
RANK_MODULE = "eightfold.engine.distributed.worker"


def forked_ranks():
    """For engines on the CPU."""
    return forked(RANK_MODULE)


@contextmanager
def forked(forked_module):
    """Forks the children that run `forked_module`. Yields a list that gains each one as it starts."""
    started = []
    launch_other = process._launch

    def launch(module, *arguments):
        if module != forked_module:
            return launch_other(module, *arguments)
        started.append(ForkedProcess(module, *arguments))
        return started[-1]

    # Meta tensors import Dynamo. It imports Triton, which must not settle on interpreting.
    forkserver.set_forkserver_preload([TRIAL_MODULE, "torch._dynamo"])
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        forkserver.ensure_running()
    with mock.patch.object(process, "_launch", launch):
        yield started


class ForkedProcess:
    """As much of `subprocess.Popen` as `Child` uses."""

    def __init__(self, module, connection, output, environment, grace_seconds):
        # multiprocessing hands a descriptor to the child only if it is wrapped in a Connection.
        with Connection(os.dup(2 if output is None else output)) as wrapped_output:
            arguments = (module, connection, wrapped_output, environment, grace_seconds)
            context = multiprocessing.get_context("forkserver")
            self._process = context.Process(target=_run, args=arguments, daemon=True)
            self._process.start()
        self.pid = self._process.pid

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self._process.exitcode


def _run(module, connection, output, environment, grace_seconds):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    process._run_child(module, connection, os.getppid(), grace_seconds)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
