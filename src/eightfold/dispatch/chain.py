"""Chains: a layer lists the ops that it computes, and the plan covers them with kernels.

A layer gives a list of nodes. Each reads and writes named values, such as "normed" or "residual". `Chain`
binds the list from right to left:

1. If the last few stages match a fusion that has a kernel, they become one stage. The longest fusion wins.
2. The last stage is bound. If its kernel takes FP8, a quantize stage goes in after the stage that makes its
   input, where step 1 can fuse it in turn.

A fusion is skipped right after its `not_after` op, so that this op can fuse with its first stage instead.
A built-in fusion also gives way if a forced or registered kernel would be bound for any of its stages, or for
a rival fusion that ends on one of them. A Triton fusion also gives way to a library's kernel.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from eightfold.dispatch.libraries import location
from eightfold.dispatch.op import ANY_TOKENS, Bucket, Op, Problem, Run
from eightfold.dispatch.plan import Binding, Plan

Names = tuple[str, ...]


def _as_given(*inputs: Any) -> tuple[Any, ...]:
    return inputs


@dataclass(frozen=True)
class Stage:
    """One op. Its first input and first output are the activations that flow from stage to stage."""

    op: Op
    problem: Problem
    inputs: Names
    outputs: Names
    # From the inputs' values to the op's arguments. It is called at each step, so it may read loaded weights.
    arguments: Callable[..., tuple[Any, ...]] = _as_given
    bucket: Bucket = ANY_TOKENS  # the step's, where `problem` covers more and a fusion needs to know
    parts: tuple["Stage", ...] = ()  # the stages that a fused stage replaces


class Call(NamedTuple):
    """Plain code between ops, such as a collective. No fusion reaches across it."""

    function: Run
    inputs: Names
    outputs: Names


def rename(source: str, result: str) -> Call:
    """Gives a value a second name, which keeps it when a later node writes to the first."""
    return Call(lambda value: value, (source,), (result,))


class Section(NamedTuple):
    """Nodes that `drive(chain, *inputs)` runs as it likes, such as once for each piece of a batch.

    If they read their first input only as FP8, it is quantized before the section.
    """

    nodes: Sequence["Node"]
    drive: Run
    inputs: Names
    outputs: Names


Node = Stage | Call | Section


class Fusion(NamedTuple):
    ops: tuple[Op, ...]  # of neighbouring stages
    # From those stages to the stages that replace them; none if the fusion does not apply to their problems.
    fuse: Callable[..., list[Stage]]
    not_after: Op | None = None  # leaves its first stage to a fusion with this op


class Rules(NamedTuple):
    """What a chain must know of particular ops."""

    fusions: Sequence[Fusion]  # the longest first
    quantize_for: Callable[[Stage], Stage]  # the stage that quantizes a GEMM's first input


@dataclass(eq=False)
class Link:
    """A node with its kernel bound."""

    run: Run  # takes the inputs' values
    inputs: Names
    outputs: Names
    stage: Stage | None = None
    binding: Binding | None = None
    inner: "Chain | None" = None  # of a section
    expired: Names = ()  # inputs that nothing later reads, whose memory can go


class Chain:
    """Making one binds `nodes`. Call it with the values of `inputs` to get the value of `output`."""

    def __init__(
        self,
        plan: Plan,
        rules: Rules,
        nodes: Sequence[Node],
        inputs: Names,
        output: str,
        *,
        may_take_fp8: bool = False,
    ) -> None:
        """With `may_take_fp8`, quantizing the first input may be left to the caller; see `quantizer`."""
        self._plan = plan
        self._rules = rules
        self._inputs = inputs
        self._output = output
        self._links: list[Link] = []
        self._unbound = list(nodes)
        self._live = {output}  # the values that bound links read
        self._leading_quantizer: Stage | None = None  # a quantize stage that went in before all other nodes

        self.quantizer = self._bind_all(may_take_fp8)  # what the caller must run on the first input
        if self.quantizer:
            self._inputs = (*self.quantizer.outputs, *inputs[1:])
        self._links.reverse()
        self._resolve_names()

    def __call__(self, *inputs: Any) -> Any:
        assert len(inputs) == len(self._inputs)
        # Outside a CUDA graph this runs on every call, so names were resolved to positions at load.
        values = [*inputs, *self._unset]
        for link, read, expired, written in self._program:
            result = link.run(*read(values))
            for position in expired:
                values[position] = None
            if len(written) == 1:
                values[written[0]] = result
            else:
                for position, value in zip(written, result, strict=True):
                    values[position] = value
        return values[self._output_position]

    def links(self) -> Iterator[Link]:
        """In the order in which they run, those of sections included."""
        for link in self._links:
            yield from link.inner.links() if link.inner else [link]

    def _resolve_names(self) -> None:
        """Gives each named value a position in a list. The inputs come first."""
        outputs = [name for link in self._links for name in link.outputs]
        position = {name: index for index, name in enumerate(dict.fromkeys([*self._inputs, *outputs]))}

        def positions(names: Names) -> list[int]:
            return [position[name] for name in names]

        self._unset = [None] * (len(position) - len(self._inputs))
        self._output_position = position[self._output]
        self._program = [
            (link, _reader(positions(link.inputs)), positions(link.expired), positions(link.outputs))
            for link in self._links
        ]

    def _bind_all(self, may_take_fp8: bool) -> Stage | None:
        """Binds the nodes from right to left. Returns any quantize stage that is left to the caller."""
        while self._unbound:
            if self._fuse_last_stages():
                continue
            node = self._unbound.pop()
            if may_take_fp8 and node is self._leading_quantizer and self._inputs[0] not in self._live:
                return self._leading_quantizer
            self._bind(node)
        return None

    def _bind(self, node: Node) -> None:
        quantizer = None
        match node:
            case Stage():
                binding = self._plan.bind(node.op, node.problem)
                link = Link(partial(_run_stage, node, binding), node.inputs, node.outputs, node, binding)
                if binding.kernel.takes_fp8:
                    quantizer = self._rules.quantize_for(node)
            case Section():
                inner = Chain(
                    self._plan, self._rules, node.nodes, node.inputs, *node.outputs, may_take_fp8=True
                )
                link = Link(partial(node.drive, inner), node.inputs, node.outputs, inner=inner)
                quantizer = inner.quantizer
            case Call():
                link = Link(*node)

        self._live -= set(link.outputs)
        if quantizer:
            link.inputs = (*quantizer.outputs, *link.inputs[1:])
            if link.inputs[0] not in self._live:  # otherwise a later link has asked for it already
                self._insert_after_its_source(quantizer)
        link.expired = tuple(set(link.inputs) - self._live)
        self._live |= set(link.inputs)
        self._links.append(link)

    def _insert_after_its_source(self, quantizer: Stage) -> None:
        position = len(self._unbound)
        while position and quantizer.inputs[0] not in self._unbound[position - 1].outputs:
            position -= 1
        self._unbound.insert(position, quantizer)
        if position == 0:
            self._leading_quantizer = quantizer

    def _fuse_last_stages(self) -> bool:
        """Replaces the last unbound stages by the longest fusion that can serve them, if there is one."""
        end = len(self._unbound)
        for start, replacement in self._fusions_ending_at(end):
            choices = self._choices(replacement)
            unserved = [choice for choice in choices if not self._plan.has_kernel(choice)]
            if unserved:
                for choice in unserved:
                    self._plan.note_unfused(choice)
                continue
            if reason := self._reason_to_give_way(start, replacement, choices):
                for choice in choices:
                    self._plan.note_unfused(choice, reason)
                continue
            self._unbound[start:] = replacement
            return True
        return False

    def _reason_to_give_way(self, start: int, replacement: list[Stage], choices: list[Binding]) -> str | None:
        if all(map(self._plan.is_user_kernel, choices)):
            return None
        if bypassed := self._bypassed_user_kernel(start, replacement):
            return f"would bypass your {bypassed.op_name} kernel"
        if bypassed := self._bypassed_library_kernel(start, choices):
            return f"would bypass a library's {bypassed.op_name} kernel"
        return None

    def _choices(self, replacement: list[Stage]) -> list[Binding]:
        return [self._plan.choose(stage.op, stage.problem) for stage in replacement if stage.parts]

    def _fusions_ending_at(self, end: int) -> Iterator[tuple[int, list[Stage]]]:
        """Where each fusion starts that fits the unbound nodes before `end`, and its stages."""
        last = self._unbound[end - 1]
        if not isinstance(last, Stage):
            return
        for fusion in self._rules.fusions:
            start = end - len(fusion.ops)
            if fusion.ops[-1] is not last.op or start < 0:
                continue
            stages = [node for node in self._unbound[start:end] if isinstance(node, Stage)]
            if tuple(stage.op for stage in stages) != fusion.ops or not _are_connected(stages):
                continue
            before = self._unbound[start - 1] if start else None
            if isinstance(before, Stage) and before.op is fusion.not_after:
                continue
            replacement = fusion.fuse(*stages)
            lost = _outputs(stages) - _outputs(replacement)
            if replacement and not lost & self._live_after(end):
                yield start, replacement

    def _live_after(self, end: int) -> set[str]:
        live = self._live
        for node in reversed(self._unbound[end:]):
            live = (live - set(node.outputs)) | set(node.inputs)
        return live

    def _bypassed_user_kernel(self, start: int, replacement: list[Stage]) -> Binding | None:
        """A user's kernel that would serve a stage from `start` on, alone or in another fusion."""
        if not self._plan.may_have_user_kernels:
            return None
        kept_ops = {stage.op for stage in replacement}
        for index, node in enumerate(self._unbound[start:], start):
            assert isinstance(node, Stage)
            other_fusions = [stage for _, stages in self._fusions_ending_at(index + 1) for stage in stages]
            for rival in (node, *other_fusions):
                choice = self._plan.choose(rival.op, rival.problem)
                if rival.op not in kept_ops and self._plan.is_user_kernel(choice):
                    return choice
        return None

    def _bypassed_library_kernel(self, start: int, fusions: list[Binding]) -> Binding | None:
        """A library's kernel that serves one of the stages, if it ranks ahead of the fusion's kernel.

        A fused kernel, such as "triton", has the rank of the stage's own kernel of that name.
        """
        fused_names = {fusion.kernel.name for fusion in fusions}
        for node in self._unbound[start:]:
            assert isinstance(node, Stage)
            kernels = node.op.kernels
            if not any(kernel.library and location(kernel.library) for kernel in kernels):
                continue
            choice = self._plan.choose(node.op, node.problem)
            if choice.kernel.library:
                outranked = kernels[kernels.index(choice.kernel) + 1 :]
                if any(kernel.name in fused_names for kernel in outranked):
                    return choice
        return None


def store(values: dict[str, Any], outputs: Names, result: Any) -> None:
    """A node with several outputs returns a tuple of them."""
    if len(outputs) == 1:
        values[outputs[0]] = result
    else:
        values.update(zip(outputs, result, strict=True))


def _reader(positions: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """`itemgetter` returns a sequence only for several positions, or for a slice."""
    if len(positions) > 1:
        return itemgetter(*positions)
    first = positions[0] if positions else 0
    return itemgetter(slice(first, first + len(positions)))


def _run_stage(stage: Stage, binding: Binding, *inputs: Any) -> Any:
    return binding.run(*stage.arguments(*inputs))


def _are_connected(stages: list[Stage]) -> bool:
    """Whether each stage after the first takes its activations from one before it."""
    return all(stage.inputs[0] in _outputs(stages[:index]) for index, stage in enumerate(stages) if index)


def _outputs(stages: list[Stage]) -> set[str]:
    return {name for stage in stages for name in stage.outputs}
