"""The process of a follower rank. It starts up as rank 0 does, and then runs rank 0's commands."""

import pickle
from functools import partial
from multiprocessing.connection import Connection

import torch

from eightfold.console import log
from eightfold.dispatch.hardware.cards import find_device
from eightfold.dispatch.hardware.device import INTERPRETER
from eightfold.dispatch.registry import register
from eightfold.engine.distributed.launch import RankArguments, join, shared_options
from eightfold.engine.distributed.runner import SharedRunner
from eightfold.engine.startup.model_spec import read_spec
from eightfold.engine.startup.start import start
from eightfold.kernels.catalog import OPS
from eightfold.parallel.control_plane import ConnectedControlPlane
from eightfold.parallel.follower import run_follower_rank


def _work(arguments: RankArguments, control: ConnectedControlPlane) -> None:
    options = shared_options(control.store, model=arguments.model, device=arguments.device)
    device = (
        INTERPRETER if arguments.device == INTERPRETER.arch else find_device(arguments.device, options.arch)
    )
    if device.is_gpu:
        torch.cuda.set_device(device.torch)
    kernels = pickle.loads(arguments.kernels) if arguments.kernels else []
    for op, kernel in kernels:
        register(OPS[op], kernel.name, kernel.build(None, device), kernel.objections)
    spec = read_spec(options, device, arguments.rank)
    with torch.inference_mode():
        join(control, spec, options, arguments.address)
        runner = start(spec, options, control).runner
        assert isinstance(runner, SharedRunner)
        runner.follow()


def main(_parent: Connection, arguments: RankArguments) -> None:
    log.disabled = True  # rank 0 logs the same notices
    run_follower_rank(arguments.rendezvous, arguments.rank, partial(_work, arguments))
