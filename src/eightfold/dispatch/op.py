"""One declaration per operation: dispatch, trials and the kernel tests are all generated from it."""

import importlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch

from eightfold.dispatch.draw import Draw
from eightfold.dispatch.hardware.device import Device

Run = Callable[..., Any]


class Bucket(NamedTuple):
    """The token counts that one bound kernel serves. `high` is None where there is no limit."""

    low: int
    high: int | None

    def __str__(self) -> str:
        return f"{self.low}-{self.high}" if self.high else f"{self.low}+"


ANY_TOKENS = Bucket(1, None)
# In the metadata of a problem's field: a function from its value to the value that goes in the tuning key.
# Problems with the same key share their tuned winners.
TUNED_AS = "tuned_as"


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything about a call that is known at load. Each op extends it with its shapes."""

    dtype: torch.dtype
    tokens: Bucket = ANY_TOKENS

    def describe(self) -> str:
        """The shape in a few words, without the dtype and the token counts."""
        raise NotImplementedError

    def private_features(self) -> list[str]:
        """What it needs that its op's public contract does not cover. No registered kernel is offered it."""
        return []


@dataclass(frozen=True)
class Kernel:
    """One way to compute an op.

    `objections` lists every reason why it cannot serve a problem. `build` settles tiles and launch
    options once, and returns a function with the arguments of the op's reference.

    For `eightfold tune`, `tilings` may offer other values for `build`'s keyword `tiling`: dataclasses of
    plain values. The default tiling comes first, and then the most promising.

    A kernel whose `run` picks a binary by the token count lists their tilings in `served_tilings`. Each
    then has a trial of its own, and the kernel serves only if all pass.
    """

    name: str
    objections: Callable[[Any, Device], list[str]]
    build: Callable[..., Run]
    takes_fp8: bool = False  # its activations must arrive quantized
    capturable: bool = True  # it may run inside a CUDA graph
    third_party: bool = False
    library: str = ""  # the optional package that it calls, which compiles on first use
    tilings: Callable[[Any, Device], Iterable[Any]] | None = None
    served_tilings: Callable[[Any, Device], Iterable[Any]] | None = None
    tiling: str = ""  # the tiling that it is fixed to, spelt out; empty if its rule chooses

    @property
    def label(self) -> str:
        """The name, with the tiling if it is fixed."""
        return f"{self.name} {self.tiling}" if self.tiling else self.name

    def tiled(self, tiling: Any) -> "Kernel":
        """This kernel, fixed to one of its `tilings`."""
        values = tiling._asdict() if isinstance(tiling, tuple) else asdict(tiling)  # type: ignore[attr-defined]
        spelt = ",".join(f"{name}={value}" for name, value in values.items())
        return replace(self, build=partial(self.build, tiling=tiling), tiling=spelt, served_tilings=None)

    def variants(self, problem: Problem, device: Device) -> list["Kernel"]:
        """The fixed kernels among which this one picks at each call. Empty if it has only one binary."""
        try:
            tilings = list(self.served_tilings(problem, device)) if self.served_tilings else []
        except Exception:  # such as an import error, which the kernel's own trial will report
            return []
        return [self.tiled(tiling) for tiling in tilings] if len(tilings) > 1 else []


class Residual(NamedTuple):
    """Where an op takes the residual stream, and where it returns the new one."""

    argument: int
    result: int


@dataclass(frozen=True, eq=False)
class Alias:
    """A second public name of an op, for some of its problems.

    For those problems it takes the op's place in `register_kernel`, `--kernel`, the plan's table and tuned
    winners. Registered kernels get the alias's own arguments.
    """

    name: str
    reference: Run  # takes the alias's arguments
    kernels: tuple[Kernel, ...]  # those of the op's kernels that may serve its problems
    covers: Callable[[Any], bool]  # problem -> whether it goes by this name
    private_features: Callable[[Any], list[str]]  # in place of `Problem.private_features`
    arguments: Callable[..., tuple[Any, ...]]  # from the op's arguments to the alias's


@dataclass(frozen=True, eq=False)
class Op:
    """An operation: what it means, how to check it, and the kernels that offer it, best first."""

    name: str
    reference: Run
    # (problem, token count, kernel.takes_fp8, draw) -> the reference's arguments.
    # Shapes depend on the problem and the token count alone, so that a graph can replay new values.
    make_inputs: Callable[[Any, int, bool, Draw], tuple[Any, ...]]
    # (problem, kernel.takes_fp8) -> the relative error allowed in any row or column.
    tolerance: Callable[[Any, bool], float]
    kernels: tuple[Kernel, ...]
    reference_capturable: bool = True
    # For an op that makes choices, such as routing: a reference that takes the kernel's result as its first
    # argument, and breaks near ties the same way.
    reference_given_result: Run | None = None
    # Its FP8 results are sums. A sum that nearly cancels can be many codes off and still within tolerance.
    sums_may_cancel: bool = False
    # For an op that adds to the residual stream, which the canary follows through the model.
    residual: Residual | None = None
    # Inputs for `eightfold tune`, where the trial's edge cases would not time like a real step.
    typical_inputs: Callable[[Any, int, bool, Draw], tuple[Any, ...]] | None = None
    alias: Alias | None = None

    def named_for(self, problem: Problem) -> "Op | Alias":
        """The op as users know it for this problem."""
        return self.alias if self.alias and self.alias.covers(problem) else self


def no_objections(problem: Problem, device: Device) -> list[str]:
    return []


def build_from(module: str, function: str = "build") -> Callable[..., Run]:
    """A `Kernel.build` that imports its module on first use, so that the CPU path never imports Triton."""

    def build(problem: Problem, device: Device, **options: Any) -> Run:
        run: Run = getattr(_import_kernels(module), function)(problem, device, **options)
        return run

    return build


def tilings_from(module: str, function: str = "tilings") -> Callable[..., Iterable[Any]]:
    """The same for `Kernel.tilings`."""
    return lambda *arguments, **options: getattr(_import_kernels(module), function)(*arguments, **options)


@cache
def _import_kernels(name: str) -> ModuleType:
    """Triton's hash of a kernel depends on whether its helpers were hashed before it.

    Processes that meet kernels in different orders would miss each other's binaries, and compile them again.
    So all are hashed now, in the order of their imports, which puts shared helpers first.
    """
    module = importlib.import_module(name)
    loaded = [each for key, each in sys.modules.copy().items() if key.startswith("eightfold.kernels.")]
    for kernel_module in loaded:
        for value in vars(kernel_module).values():
            getattr(value, "cache_key", None)  # reading it computes the hash
    return module
