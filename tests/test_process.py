"""Child interpreters. This module is also what they run, so it imports nothing heavy."""

import os
import signal
import subprocess
import sys

import pytest

from eightfold.process import Child, describe_exit


def main(connection, task, *arguments):
    if task == "echo":
        connection.send((arguments, os.getenv("GREETING"), "torch" in sys.modules, os.getsid(0)))
    elif task == "crash":
        os.kill(os.getpid(), signal.SIGPROF)
    elif task == "start a program":
        program = subprocess.Popen(["sleep", "600"])
        connection.send("started")
        program.wait()
    elif task == "start a child":
        child = Child(__name__, "start a program")
        connection.send(child.connection.recv())
        child.wait()


def test_a_child_gets_its_arguments_and_environment_in_a_session_of_its_own():
    large = "x" * 2**22
    child = Child(__name__, "echo", 1, large, environment=os.environ | {"GREETING": "hello"})
    assert child.connection.recv() == ((1, large), "hello", False, child.pid)
    assert child.wait() == 0


def test_a_signal_is_a_negative_status():
    assert Child(__name__, "crash").wait() == -signal.SIGPROF
    assert describe_exit(-signal.SIGSEGV).startswith("Segmentation fault")
    assert describe_exit(3) == "exit status 3"


@pytest.mark.parametrize("task", ["start a program", "start a child"])
def test_nothing_outlives_a_child_that_is_stopped(task):
    readable, writable = os.pipe()
    child = Child(__name__, task, output=writable)
    os.close(writable)
    assert child.connection.recv() == "started"
    assert child.wait(0) is None
    assert child.stop() == -signal.SIGKILL
    with os.fdopen(readable, "rb") as output:
        assert output.read() == b""  # returns once every process that inherited the pipe is gone
