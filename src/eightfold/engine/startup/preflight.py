"""Finds all that would stop a model from starting. It compiles nothing, and reads or downloads no weights."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from eightfold.checkpoint.files import ModelFiles
from eightfold.checkpoint.tensors import TensorFiles
from eightfold.config.engine_options import EngineOptions
from eightfold.console import gib, muted_notices, notice
from eightfold.dispatch import Device
from eightfold.engine.distributed.launch import local_devices
from eightfold.engine.runner.limits import Limits, announce_smaller_steps, resolve_limits
from eightfold.engine.startup.memory import (
    HIGHEST_ADVISED_UTILIZATION,
    SAFE_SHARE_OF_ESTIMATE,
    USEFUL_CONTEXT,
    MemoryBudget,
)
from eightfold.engine.startup.model_spec import ModelSpec, check_spec
from eightfold.engine.startup.start import with_lora
from eightfold.errors import Blockers, EightfoldError
from eightfold.kernels.attention.kv_cache import PAGE_SIZE
from eightfold.kernels.catalog import require_kernels
from eightfold.models.decoder import Decoder
from eightfold.models.parallel_config import require_even_split
from eightfold.parallel import Group
from eightfold.text.tokenizer import Tokenizer, load_tokenizer

_MOST_GPUS_IN_A_MACHINE = 8
_ADVISED_UTILIZATIONS = (0.95, HIGHEST_ADVISED_UTILIZATION)


class Fit(NamedTuple):
    """Whether a rank's share of a model fits in memory."""

    fits: bool
    weight_bytes: int
    available_bytes: int
    kv_tokens: int  # an estimate, as no step has been measured
    context: int
    max_num_batched_tokens: int
    max_num_seqs: int
    problem: str | None
    cache_groups: list[dict[str, Any]]  # each one's kind, layers, pages and bytes

    def describe(self) -> str:
        if self.problem:
            return f"Does not fit. {self.problem}"
        return (
            f"Fits: {gib(self.weight_bytes)} of weights in {gib(self.available_bytes)}, with room for "
            f"about {self.kv_tokens:,} tokens of KV cache and a context of {self.context:,}."
        )


class Preview(NamedTuple):
    """What the checks have learnt of the model. A field is None if a blocker was in the way."""

    spec: ModelSpec | None = None
    tokenizer: Tokenizer | None = None  # also None if the model has none
    fit: Fit | None = None


def require_no_blockers(options: EngineOptions, device: Device) -> tuple[ModelSpec, Tokenizer | None]:
    """The first step of a start. It raises one error that lists every blocker."""
    blockers = Blockers()
    spec, tokenizer, _ = find_blockers(options, device, blockers, starting=True)
    blockers.raise_if_any()
    assert spec is not None
    return spec, tokenizer


def find_blockers(
    options: EngineOptions,
    device: Device,
    blockers: Blockers,
    *,
    starting: bool = False,
    check_fit: bool = True,
) -> Preview:
    """Adds each blocker that it finds to `blockers`.

    With `starting`, a real start follows and measures the fit. So it is estimated here only for a start that
    is refused anyway. Turn `check_fit` off if `device` is only a stand-in.
    """
    blockers.attempt("flags", require_kernels, options.kernel)
    if not device.absent:
        blockers.attempt("device", local_devices, options, device)
    files = blockers.attempt("model", ModelFiles, options.model, options.revision)
    if files is None:
        return Preview()
    spec = check_spec(files, options, device, blockers)
    tokenizer = None
    if not options.skip_tokenizer_init and "model" not in blockers:
        # Without tokenizer.json, only the family tells how to read the vocabulary.
        family = spec.config.family if spec else None
        if family or options.tokenizer or (files.folder / "tokenizer.json").exists():
            tokenizer = blockers.attempt(
                "tokenizer", load_tokenizer, files, family or "llama", options.tokenizer
            )
    if spec is None or not check_fit:
        return Preview(spec, tokenizer)
    with muted_notices() if starting else nullcontext():  # the start gives these notices itself
        fit = _check_fit(spec, options, blockers, starting)
    return Preview(spec, tokenizer, fit)


def _check_fit(spec: ModelSpec, options: EngineOptions, blockers: Blockers, starting: bool) -> Fit | None:
    limits = blockers.attempt("flags", resolve_limits, options, spec.config, spec.device, spec.draft_lengths)
    if limits is None:  # go on with the model's own context
        options = replace(options, max_model_len=None)
        limits = resolve_limits(options, spec.config, spec.device, spec.draft_lengths)
    budget = new_budget(options, spec.device)
    format_is_known = "format" not in blockers  # the weights' size depends on it
    try:
        require_even_split(spec.config, options.tensor_parallel_size, spec.parallel)
    except EightfoldError as error:
        remedy = _suggest_tp(spec, options, limits, budget, fewest=1) if format_is_known else ""
        blockers.add("flags", EightfoldError(f"{error}{remedy}"))
        return None
    if not format_is_known:
        return None
    model = blockers.attempt("architecture", _model_from_config, spec, options)
    if model is None:
        return None
    shrunk = budget.shrink_steps(model, limits)
    if starting and budget.could_run(model, shrunk) and not blockers:
        return None  # the start reads the headers and measures a step itself

    # Such a start is refused without opening the weights.
    hopeless_start = starting and not budget.could_hold(model, shrunk)
    if options.load_format != "dummy" and not hopeless_start:
        draft = spec.draft.checkpoint if spec.draft else None
        if draft and draft.files is not spec.files:
            blockers.attempt("draft", _required_weight_files, draft.files, spec.device)
        model = blockers.attempt("weights", _model_from_headers, spec, options) or model
    budget.count_free()
    fit = estimate_fit(model, spec, options, limits, budget)
    if fit.problem:
        blockers.add("fit", EightfoldError(fit.problem))
    return fit


def _model_from_config(spec: ModelSpec, options: EngineOptions) -> Decoder:
    return with_lora(spec.with_dummy_weights(), options)


def _model_from_headers(spec: ModelSpec, options: EngineOptions) -> Decoder | None:
    """Its size follows from the files' headers, and so is exact. None if the files are not here."""
    paths = _required_weight_files(spec.files, spec.device) or spec.local_weight_files()
    return with_lora(spec.with_stored_layout(TensorFiles(paths)), options) if paths else None


def _required_weight_files(files: ModelFiles, device: Device) -> list[Path]:
    """The weight files that must be here now. Raises if they are missing."""
    if files.on_hub:  # a start downloads them
        return []
    # With --gpu the question is about another machine, which may have them.
    if device.absent and not files.has_any_weights:
        notice(f"{files.name!r} has no weights, so this goes by its config. A start needs them.")
        return []
    return files.weight_files()


def new_budget(options: EngineOptions, device: Device) -> MemoryBudget:
    """The memory that one rank may use, in the replica that has the least. On a CPU, ranks share it."""
    local_ranks = options.data_parallel_size * options.tensor_parallel_size // options.nnodes
    return MemoryBudget(_of_smallest_replica(options), device, 1 if device.is_gpu else local_ranks)


def _of_smallest_replica(options: EngineOptions) -> EngineOptions:
    utilization = min(map(options.utilization_of, range(options.data_parallel_size)))
    return replace(options, gpu_memory_utilization=utilization)


def estimate_fit(
    model: Decoder, spec: ModelSpec, options: EngineOptions, limits: Limits, budget: MemoryBudget
) -> Fit:
    """If `model` does not fit, the problem names the flags, and the number of GPUs, with which it would."""
    fit = _estimate(model, spec, limits, budget)
    if fit.fits:
        return fit
    ranks = options.tensor_parallel_size
    # Fewer ranks than this could not hold the weights, even if they split them evenly.
    fewest = max(ranks + 1, model.size * ranks // max(budget.allowed, 1))
    flags = _suggest_flags(model, spec, options, budget)
    more_gpus = _suggest_tp(spec, options, limits, budget, fewest)
    return fit._replace(problem=f"{fit.problem}{flags}{more_gpus}")


def _estimate(model: Decoder, spec: ModelSpec, usual: Limits, budget: MemoryBudget) -> Fit:
    limits = budget.shrink_steps(model, usual)
    problem = None
    pages = [0 for _ in model.cache_groups]
    context = 0
    try:
        budget.require_fit(model, limits, spec.could_be_quantized)
        pages = budget.estimate_pages(model, limits)
        context = budget.fit_context(model, limits, pages)
        announce_smaller_steps(usual, limits)
    except EightfoldError as error:
        problem = str(error)
    groups = [
        {"kind": str(kind), "layers": layers, "pages": count, "bytes": count * page_bytes}
        for (kind, layers, page_bytes), count in zip(model.cache_groups, pages, strict=True)
    ]
    return Fit(
        fits=problem is None,
        weight_bytes=model.size,
        available_bytes=budget.allowed,
        kv_tokens=pages[0] * PAGE_SIZE,
        context=context,
        max_num_batched_tokens=limits.tokens,
        max_num_seqs=limits.sequences,
        problem=problem,
        cache_groups=groups,
    )


def _suggest_flags(model: Decoder, spec: ModelSpec, options: EngineOptions, budget: MemoryBudget) -> str:
    """A sentence to append to an error, with the mildest flags that fit the model on the same GPUs."""
    if not spec.device.is_gpu:
        return ""

    def estimate(changes: dict[str, Any]) -> Fit:
        with muted_notices():
            changed = replace(options, **changes)
            limits = resolve_limits(changed, spec.config, spec.device, spec.draft_lengths)
            return _estimate(model, spec, limits, budget.with_options(_of_smallest_replica(changed)))

    fitting = []
    for changes in _possible_changes(options):
        fit = estimate(changes)
        if not fit.fits:
            continue
        # A flag that is added cannot restore a default, so it gives the value that the default would take.
        defaults = {
            "max_model_len": max(int(SAFE_SHARE_OF_ESTIMATE * fit.context), 2),
            "max_num_batched_tokens": fit.max_num_batched_tokens,
            "max_num_seqs": fit.max_num_seqs,
        }
        values = {name: value or defaults[name] for name, value in changes.items()}
        if (fit := estimate(values)).fits:
            fitting.append((values, fit.context))
    if not fitting:
        return ""
    values, context = max(fitting, key=lambda found: min(found[1], USEFUL_CONTEXT))  # the first of equals
    flags = [
        f"--{name.replace('_', '-')} {value}"
        for name, value in values.items()
        if value != getattr(options, name)
    ]
    return f" It fits if you add `{' '.join(flags)}`, at a context of {context:,}."


def _possible_changes(options: EngineOptions) -> Iterator[dict[str, Any]]:
    """Changes to the options that free memory, the mildest first. None stands for an option's default."""

    def kept_or_reset(*names: str) -> list[dict[str, Any]]:
        reset = {name: None for name in names if getattr(options, name)}
        return [{}, reset] if reset else [{}]

    higher = [share for share in _ADVISED_UTILIZATIONS if share > options.gpu_memory_utilization]
    for length, utilization, steps in product(
        kept_or_reset("max_model_len"),
        [{}, *({"gpu_memory_utilization": share} for share in higher)],
        kept_or_reset("max_num_batched_tokens", "max_num_seqs"),
    ):
        yield length | utilization | steps


def _suggest_tp(
    spec: ModelSpec, options: EngineOptions, limits: Limits, budget: MemoryBudget, fewest: int
) -> str:
    """A sentence to append to an error, with the smallest tensor_parallel_size from `fewest` that fits."""
    if not spec.device.is_gpu:
        return ""
    for ranks in range(fewest, spec.config.heads + 1):
        try:
            require_even_split(spec.config, ranks, spec.parallel)
            with muted_notices():
                model = _model_from_config(replace(spec, group=Group(0, ranks)), options)
                fit = _estimate(model, spec, limits, budget)
        except EightfoldError:
            continue
        if fit.fits:
            return f" It fits with {_describe_tp(ranks, options)}, at a context of {fit.context:,}."
    return " With these flags, no -tp fits on this kind of GPU."


def _describe_tp(ranks: int, options: EngineOptions) -> str:
    """-dp multiplies the GPUs that -tp takes, so the advice must say what becomes of it."""
    # With expert parallelism, a -dp that was given is already part of tensor_parallel_size.
    flags = f"-tp {ranks} -dp 1" if options.enable_expert_parallel else f"-tp {ranks}"
    if ranks > _MOST_GPUS_IN_A_MACHINE:
        no_replicas = " and without -dp" if options.data_parallel_size > 1 else ""
        return f"{flags}, over several machines (--nnodes){no_replicas}"
    if options.data_parallel_size > 1:
        return f"{flags} for each replica ({ranks * options.data_parallel_size} GPUs, unless you lower -dp)"
    return flags
