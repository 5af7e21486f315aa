"""Trial processes that are forked from one that has imported torch, which is most of the time to start one.

Each is still a process of its own, which has run no kernel and gets its jobs over the same pipe.
"""

import multiprocessing
import os
import subprocess
import sys
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from unittest import mock

from eightfold.dispatch.trial import child


def start_server():
    # Meta tensors import Dynamo. It imports Triton, which must not settle on interpreting.
    forkserver.set_forkserver_preload([child.__name__, "torch._dynamo"])
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        forkserver.ensure_running()


class ForkedChild:
    """As much of `subprocess.Popen` as a `Worker` uses."""

    def __init__(self, command, *, stdout, pass_fds, env, **_):
        with Connection(os.dup(*pass_fds)) as pipe:
            self._process = multiprocessing.get_context("forkserver").Process(
                target=_serve, args=(pipe, stdout.name, env, command[-1]), daemon=True
            )
            self._process.start()
        self.pid = self._process.pid

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired(child.__name__, timeout)
        return self._process.exitcode


def _serve(pipe, log, environment, timeout):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    child.main(pipe.fileno(), os.getppid(), timeout)
