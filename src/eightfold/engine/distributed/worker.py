"""The process of a follower rank. It starts up as rank 0 does, and then runs rank 0's commands."""

from functools import partial
from multiprocessing.connection import Connection

import torch

from eightfold.console import log
from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.dispatch.trial.pickling import register_packed_kernels
from eightfold.engine.distributed.launch import RankArguments, join, shared_options
from eightfold.engine.distributed.runner import SharedRunner
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import start
from eightfold.parallel.control_plane import ConnectedControlPlane
from eightfold.parallel.follower import run_follower_rank


def _work(arguments: RankArguments, control: ConnectedControlPlane) -> None:
    options = shared_options(control.store, model=arguments.model, device=arguments.device)
    is_interpreted = arguments.device == INTERPRETER.arch
    device = INTERPRETER if is_interpreted else find_device(arguments.device, options.arch)
    if device.is_gpu:
        torch.cuda.set_device(device.torch)
    register_packed_kernels(arguments.kernels)
    spec = read_spec(options, device, arguments.rank)
    with torch.inference_mode():
        join(control, spec, options, arguments.address)
        runner = start(spec, options, control).runner
        assert isinstance(runner, SharedRunner)
        runner.follow()


def main(_parent: Connection, arguments: RankArguments) -> None:
    log.disabled = True  # rank 0 logs the same notices
    run_follower_rank(arguments.rendezvous, arguments.rank, partial(_work, arguments))
