"""Modules whose kernels are all chosen, tried and loaded before their first call."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from eightfold.dispatch import Draw, Plan
from eightfold.dispatch.chain import Chain
from eightfold.errors import EightfoldError
from eightfold.kernels.common.fp8 import FP8
from eightfold.kernels.gemm.op import bucket_index
from eightfold.kernels.moe.router.op import Routes
from eightfold.ops.checks import FLOATS, as_dense, as_fp8, require_float, require_shape
from eightfold.ops.no_gradients import refuse_gradients
from eightfold.ops.pipeline import Step, as_steps

if TYPE_CHECKING:
    from eightfold.ops.replay import Replay

Sizes = tuple[int, ...]

# A custom op cannot take a module, so it takes a number that stands for one.
_by_handle: WeakValueDictionary[int, "PreparedModule"] = WeakValueDictionary()
_handles = itertools.count()

# The allocator of `torch.compile`'s code. It skips PyTorch's dispatcher, and so takes half the time.
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

Signature = tuple[object, ...]  # of a call: its token count, and the types of any routing tensors


def signature(tokens: int, routing: Sequence[Tensor]) -> Signature:
    return (tokens, *[tensor.dtype for tensor in routing]) if routing else (tokens,)


@lru_cache(maxsize=1024)
def _sizes_of_call(shape: Sizes, out_features: int) -> tuple[int, int, Sizes, Sizes]:
    """For an `x` of this shape: its width, its token count, and the result's shape and strides."""
    *leading, width = shape or (0,)
    out_shape = *leading, out_features
    out_strides = tuple(math.prod(out_shape[axis + 1 :]) for axis in range(len(out_shape)))
    return width, math.prod(leading), out_shape, out_strides


class _Held(NamedTuple):
    """What a buffer must be, also after it is replaced."""

    shape: Sizes
    dtype: torch.dtype | None  # None for a bias, which has the module's type


class PreparedModule(nn.Module, ABC):
    """Has a chain for each bucket of token counts. Its tensors are buffers, and its chains point to them."""

    _steps: list[list[Step]]  # by bucket; empty until it is prepared

    def __init__(self, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        super().__init__()
        require_float("dtype", dtype)
        self.in_features = in_features
        self.out_features = out_features
        self.dtype = dtype
        self._held: dict[str, _Held] = {}  # the buffers that kernels read; a user may register others
        self._start_unprepared()

    @abstractmethod
    def bind(self, plan: Plan) -> list[Chain]:
        """A chain for each of `BUCKETS`."""

    @abstractmethod
    def usual_inputs(self, tokens: int, draw: Draw) -> list[tuple[Tensor, ...]]:
        """Random inputs for `forward`, once with each signature that callers tend to use."""

    @property
    def runs_user_code(self) -> bool:
        """A module that calls a user's function gets no graphs, since the function may have state."""
        return False

    @property
    def device(self) -> torch.device:
        return self.held_tensors()[0].device

    def held_tensors(self) -> list[Tensor]:
        """The weights, scales and biases, in a fixed order."""
        return [tensor for name in self._held if (tensor := self._buffers[name]) is not None]

    @property
    def is_prepared(self) -> bool:
        return bool(self._steps)

    def install(self, chains: list[Chain], plan: Plan) -> None:
        self._replays: dict[Signature, Replay] = {}
        self._addresses = [tensor.data_ptr() for tensor in self.held_tensors()]
        self._steps = [as_steps(chain) for chain in chains]
        self._device = self.device
        self._device_type = self._device.type
        self._gpu = self._device.index
        # Earlier kernels stay alive, because a CUDA graph may hold their code and buffers.
        self._plans.append(plan)

    def uninstall(self) -> None:
        self._steps = []

    def use_replays(self, replays: dict[Signature, "Replay"]) -> None:
        """Each graph takes the addresses of a call's inputs, of `held_tensors`, and of the result."""
        self._replays = replays

    def _hold(self, name: str, tensor: Tensor | None, shape: Sizes, dtype: torch.dtype | None = None) -> None:
        """Registers a buffer that kernels read. Without a `dtype` it is a bias, and may be None."""
        if isinstance(tensor, Tensor) and self._held and tensor.device != self.device:
            raise EightfoldError(f"{name} is on {tensor.device}, but the weight is on {self.device}.")
        self._held[name] = _Held(shape, dtype)
        self.register_buffer(name, self._as_held(name, tensor))

    def _as_held(self, name: str, tensor: object) -> Tensor | None:
        """The result shares `tensor`'s memory, if kernels can read that as it is."""
        shape, dtype = self._held[name]
        if tensor is None and dtype is None:
            return None
        if not isinstance(tensor, Tensor):
            wanted = "a tensor" if dtype else "a tensor or None"
            raise EightfoldError(f"{name} must be {wanted}, not {type(tensor).__name__}.")
        require_shape(name, tensor, shape)
        converted = as_fp8(name, tensor) if dtype == FP8 else tensor.to(dtype or self.dtype)
        return as_dense(converted.detach())

    def _call(self, x: Tensor, *routing: Tensor) -> Tensor:
        # The custom op costs more than all the rest, so only a compiler and autograd get it.
        if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
            if self._is_autocast(x):  # a compiled graph runs with autocast off
                x = x.to(self.dtype)
            out: Tensor = _run_prepared(self._handle, self.out_features, x, *routing)
            return out
        return self.run_eagerly(x, *routing)

    def run_eagerly(self, x: Tensor, *routing: Tensor) -> Tensor:
        """Every line here costs host time in each call; see `benchmarks/ops_dispatch.py`."""
        width, tokens, out_shape, out_strides = _sizes_of_call(x.shape, self.out_features)
        fits = width == self.in_features and x.dtype is self.dtype
        if not (fits and self._steps and x.device == self._device):
            if self._is_autocast(x):
                return self.run_eagerly(x.to(self.dtype), *routing)
            raise self._why_not(x)
        if routing:
            routing = self._checked_routing(out_shape[:-1], *routing)
        x = as_dense(x)
        replay = self._replays.get(signature(tokens, routing))
        if replay is not None and replay.can_run():
            out: Tensor = empty_on_current_gpu(out_shape, out_strides, self.dtype)
            replay.run(x.data_ptr(), *map(Tensor.data_ptr, routing), *self._addresses, out.data_ptr())
            return out
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self.run_eagerly(x, *routing)
        # Autocast would change the types inside plain PyTorch kernels.
        if torch.is_autocast_enabled(self._device_type):
            with torch.autocast(self._device_type, enabled=False):
                return self.run_eagerly(x, *routing)
        if tokens == 0:
            return x.new_empty(out_shape)
        routes = self._routes(*routing) if routing else None
        # A single row counts as contiguous whatever its stride, and kernels are compiled for the stride.
        is_matrix = x.stride() == (width, 1)
        value = x if is_matrix else x.view(tokens, width)
        for step in self._steps[bucket_index(tokens)]:
            value = step(value, routes)
        return value if is_matrix else value.view(*out_shape)

    def _checked_routing(self, leading: Sizes, experts: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Checks both tensors against the `leading` axes of `x`, and returns them contiguous and aligned."""
        raise NotImplementedError

    def _routes(self, experts: Tensor, weights: Tensor) -> Routes:
        raise NotImplementedError

    def _is_autocast(self, x: Tensor) -> bool:
        """Whether `x` has another float type under `torch.autocast`, where no caller controls its type."""
        is_other_float = x.dtype != self.dtype and x.dtype in FLOATS
        return is_other_float and (x.is_cpu or x.is_cuda) and torch.is_autocast_enabled(x.device.type)

    def _why_not(self, x: Tensor) -> EightfoldError:
        name = type(self).__name__
        if not self._steps:
            return EightfoldError(
                f"This {name} is new, or was copied, moved or cast, or one of its tensors was replaced. "
                "Call eightfold.ops.prepare(model) first."
            )
        if x.dtype == FP8:
            return EightfoldError(
                f"{name}({self.extra_repr()}) takes {self.dtype}, but its input is FP8. The model's code "
                "probably casts it to this layer's `weight.dtype`, which loses the values. "
                "Cast to the layer's `dtype` instead, or leave this layer unquantized."
            )
        return EightfoldError(
            f"This {name} takes [..., {self.in_features}] in {self.dtype} on {self.device}, "
            f"not {[*x.shape]} in {x.dtype} on {x.device}."
        )

    def _start_unprepared(self) -> None:
        self._steps = []
        self._plans: list[Plan] = []
        self._handle = next(_handles)
        _by_handle[self._handle] = self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda` and `half`. PyTorch's own would cast the FP8 codes and their scales too."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        require_float("dtype", target.dtype)
        if target.dtype != self.dtype:
            self.dtype = target.dtype
            self.uninstall()
        held = {name: self._buffers[name] for name in self._held}
        # PyTorch converts whatever else the user added. Meanwhile, our buffers are hidden from it.
        self._buffers.update(dict.fromkeys(held))
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers.update(held)
        for name, tensor in held.items():
            if tensor is not None:
                is_bias = self._held[name].dtype is None
                setattr(self, name, fn(tensor) if is_bias else tensor.to(target.device))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """PyTorch would cast a weight of any other type to FP8, without a word."""
        for name, held in self._held.items():
            if held.dtype == FP8 and isinstance(state_dict.get(prefix + name), Tensor):
                state_dict[prefix + name] = as_fp8(prefix + name, state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __setattr__(self, name: str, value: Any) -> None:
        """Replacing a buffer, as `load_state_dict(assign=True)` does, leaves the chains with the old one."""
        if name in vars(self).get("_held", ()) and value is not self._buffers[name]:
            value = self._as_held(name, value)
            self.uninstall()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Kernels are neither copied nor pickled."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_steps": [], "_plans": [], "_replays": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_unprepared()


@torch.library.custom_op("eightfold::_run_prepared", mutates_args=())
def _run_prepared(
    handle: int, out_features: int, x: Tensor, experts: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    routing = [tensor for tensor in (experts, weights) if tensor is not None]
    return _by_handle[handle].run_eagerly(x, *routing)


@_run_prepared.register_fake
def _(handle: int, out_features: int, x: Tensor, experts: object = None, weights: object = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


refuse_gradients(_run_prepared)
