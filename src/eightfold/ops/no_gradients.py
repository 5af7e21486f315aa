"""Makes a backward pass through the public ops raise an error."""

from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from eightfold.errors import EightfoldError


def refuse_gradients(op: CustomOpDef) -> None:
    """Makes a backward pass through `op` raise. Without this, it would silently end there."""
    op.register_autograd(_backward, setup_context=_save_inputs)


@torch.library.custom_op("eightfold::_no_gradient", mutates_args=())
def _no_gradient(upstream: Tensor, like: Tensor) -> Tensor:
    raise EightfoldError("eightfold.ops are for inference, and have no gradients.")


_no_gradient.register_fake(lambda upstream, like: torch.empty_like(like))


def _save_inputs(ctx: Any, inputs: tuple[object, ...], output: object) -> None:
    tensors = [value if isinstance(value, Tensor) else None for value in inputs]
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    """torch.compile traces this whenever an input is a parameter. It must fail only if it is really run."""
    gradients = []
    for saved, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False):
        gradients.append(_no_gradient(upstream[-1], saved) if needed is True else None)
    return tuple(gradients)
