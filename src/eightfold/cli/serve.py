"""`eightfold serve`, which accepts any command line that `vllm serve` does."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from eightfold.cli.config_file import read_config_file
from eightfold.cli.flags import with_engine_flags, with_server_flags
from eightfold.cli.parser import Command, Flag, Positional, looks_like_flag
from eightfold.cli.serve_check import check_start, options_from_valid_values
from eightfold.config import vllm_flags
from eightfold.config.engine_options import EngineOptions
from eightfold.errors import Blockers, EightfoldError
from eightfold.server.options import ServerOptions

# These take every value up to the next flag.
_LIST_FLAGS = ("--api-key", "--served-model-name", "--lora-modules", *vllm_flags.NO_EFFECT_LISTS)
# A key that contains a slash is base64, so it has no dash, dot or underscore after it. A model's name does.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w+[_.-][\w.-]+")
_MISTYPED_FLAG = re.compile(
    r"""
    \s+ (-+[A-Za-z] | $)                # a backslash that does not end its line escapes a space
    | \s* -? [\u2010-\u2015\u2212]+ -? [A-Za-z]  # a word processor has replaced the hyphens
    | --? [A-Za-z][\w.+-]* \s           # a flag and its value in one argument
    """,
    re.VERBOSE,
)


@with_engine_flags(dict)
@with_server_flags
def serve(
    ctx: typer.Context,
    options: dict[str, Any],
    server: dict[str, Any],
    check: Annotated[
        bool, typer.Option("--check", help="List all that would stop this start, and exit with 0 or 2.")
    ] = False,
    gpu: Annotated[
        str | None, typer.Option(help="With --check, a GPU that need not be present, such as h100.")
    ] = None,
) -> None:
    """Serve a model over HTTP with OpenAI's API, in place of `vllm serve`.

    --config FILE reads flags from a YAML file. Flags on the command line override the file.
    """
    blockers: Blockers = ctx.obj
    if gpu is not None and not (check and gpu):
        blockers.add(
            "flags", EightfoldError("--gpu takes a name, and needs --check. To start, use --device.")
        )
    engine_options = options_from_valid_values(EngineOptions, options, blockers, required=["model"])
    server_options = options_from_valid_values(ServerOptions, server, blockers)
    if engine_options and server_options:
        server_options.pass_hf_overrides_to(engine_options)
        if not check and not blockers:
            from eightfold.server.run import run

            run(engine_options, server_options)
        # A start that is refused anyway is checked too, so that its error lists the model's blockers.
        elif not blockers or _is_surely_model(engine_options.model, ctx.meta["arguments"]):
            check_start(engine_options, server_options, gpu, blockers)
    blockers.raise_if_any()


def _is_surely_model(value: str, arguments: list[str]) -> bool:
    """On a line with mistakes, MODEL may be a stray key, which must be neither shown nor sent to the hub."""
    return _looks_like_model(value) or (arguments[:1] == [value] and "/" in value)


class ServeCommand(Command):
    """Adds vLLM's other flags, lists of values, --model and --config."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A mistyped --api-key would become a value of the flag before it, and the server would have no key.
        for position, argument in enumerate(args, start=1):
            if _MISTYPED_FLAG.match(argument):
                raise EightfoldError(
                    f"Argument {position} after `serve` looks like a mistyped flag. It is not shown, because "
                    "it may hold a key. Look for a space after a backslash, a long dash in place of --, or "
                    "quotes around a flag and its value. If it is a value, write it as --FLAG=VALUE."
                )
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)

    def spell(self, name: str) -> str:
        return vllm_flags.standard_spelling(name)

    def is_switch(self, name: str) -> bool:
        return super().is_switch(name) or name in vllm_flags.NO_EFFECT_SWITCHES or name.startswith("--no-")

    def takes(self, flag: Flag, argument: str) -> bool:
        # An unset shell variable leaves a flag without its value. It must not swallow --api-key instead.
        if looks_like_flag(argument):
            return False
        return not flag.values or flag.name in _LIST_FLAGS

    def known_flags(self) -> Iterable[str]:
        return [*self.options, "--config", "--model", *sorted(vllm_flags.ALL)]

    def goes_on_with_blockers(self, values: dict[str, Any]) -> bool:
        return "model" in values

    def bind(self, flags: list[Flag], positionals: list[Positional], blockers: Blockers) -> dict[str, Any]:
        from_files = self._read_config_files(flags, has_model=bool(positionals))
        model = blockers.attempt("flags", _find_model, flags, from_files, positionals)
        own_flags = []
        for flag in from_files + flags:
            if flag.spelling in ("--config", "--model"):
                continue
            if vllm_flags.is_vllm_only(flag.name):
                blockers.attempt("flags", vllm_flags.warn_or_reject, flag.spelling, flag.values)
            else:
                own_flags.append(flag)
        return super().bind(own_flags, [] if model is None else [Positional(model)], blockers)

    def _read_config_files(self, flags: list[Flag], has_model: bool) -> list[Flag]:
        """The flags of each --config file that neither the command line nor an earlier file has."""
        switches = [name for name in (*self.options, *vllm_flags.NO_EFFECT_SWITCHES) if self.is_switch(name)]
        value_flags = [name for name in self.options if not self.is_switch(name)]
        list_flags = [*_LIST_FLAGS, *(name for name, option in self.options.items() if option.multiple)]
        from_files: list[Flag] = []
        for config in flags:
            if config.spelling != "--config":
                continue
            if not config.values:
                raise EightfoldError("--config needs a YAML file.")
            given = {flag.spelling for flag in flags + from_files}
            if has_model:
                given.add("--model")
            in_file = read_config_file(config.values[0], switches, value_flags, list_flags, self._is_known)
            from_files = [flag for flag in in_file if flag.spelling not in given] + from_files
        return from_files

    def _is_known(self, name: str) -> bool:
        return name in self.options or name == "--model" or vllm_flags.is_vllm_only(name)


def _find_model(flags: list[Flag], from_files: list[Flag], positionals: list[Positional]) -> str | None:
    """Returns MODEL, if there is one. No error quotes a value, because it may be a key."""
    candidates = list(positionals)
    for flag in from_files + flags:
        if flag.spelling == "--model":
            candidates += [Positional(value) for value in flag.values]
    if len(candidates) > 1:
        raise EightfoldError(
            "More than one value belongs to no flag. Only MODEL may stand alone. "
            "A switch such as --enforce-eager takes no true or false."
        )
    if any(flag.spelling == "--model" for flag in from_files):
        _reject_model_among_keys(flags)
    model = candidates[0] if candidates else _take_model_from_list(flags)
    if model is None:
        return None
    if model.follows_key and not _looks_like_model(model.value):
        raise EightfoldError(
            "MODEL is missing, or cannot be told from a value of --api-key. "
            "Put it first: eightfold serve MODEL [FLAGS]."
        )
    return model.value


def _looks_like_model(value: str) -> bool:
    is_folder = os.path.isdir(os.path.expanduser(value))  # noqa: PTH111, PTH112 (these never raise)
    return is_folder or bool(_HUB_NAME.fullmatch(value))


def _reject_model_among_keys(flags: list[Flag]) -> None:
    """When a config file names a model, the MODEL of `--api-key KEY MODEL` would become a second key."""
    for flag in flags:
        if flag.name == "--api-key" and any(map(_looks_like_model, flag.values)):
            raise EightfoldError(
                "A value of --api-key is ambiguous: it may be a key, or a MODEL that overrides the config "
                "file's. Put MODEL first: eightfold serve MODEL [FLAGS]."
            )


def _take_model_from_list(flags: list[Flag]) -> Positional | None:
    """In `--served-model-name a b MODEL`, the list has swallowed MODEL. This takes it back out."""
    for flag in reversed(flags):
        if flag.name in _LIST_FLAGS and len(flag.values) > 1:
            return Positional(flag.values.pop(), follows_key=flag.name == "--api-key")
    return None
