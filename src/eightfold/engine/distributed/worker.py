"""The process of a rank other than 0. It starts up as rank 0 does, and then does as it is told."""

import json
import pickle
import sys
from functools import partial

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
from eightfold.parallel.follower import serve_as
from eightfold.parallel.rendezvous import Rendezvous


def _work(post: RankArguments, kernels: bytes, control: ConnectedControlPlane) -> None:
    options = shared_options(control.store, model=post.model, device=post.device)
    device = INTERPRETER if post.device == INTERPRETER.arch else find_device(post.device, options.arch)
    if device.is_gpu:
        torch.cuda.set_device(device.torch)
    for op, kernel in pickle.loads(kernels) if kernels else ():
        register(OPS[op], kernel.name, kernel.build(None, device), kernel.objections)
    spec = read_spec(options, device, post.rank)
    with torch.inference_mode():
        join(control, spec, options, post.address)
        runner = start(spec, options, control).runner
        assert isinstance(runner, SharedRunner)
        runner.follow()


def main(given: bytes) -> None:
    log.disabled = True  # rank 0 has the same to say
    line, _, kernels = given.partition(b"\n")
    rendezvous, *rest = json.loads(line)
    post = RankArguments(Rendezvous(*rendezvous), *rest)
    serve_as(post.rendezvous, post.rank, post.parent, partial(_work, post, kernels))


if __name__ == "__main__":
    main(sys.stdin.buffer.read())
