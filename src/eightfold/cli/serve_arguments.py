"""A command line as `vllm serve` takes it, into one that our parser does."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from eightfold.cli import vllm_flags
from eightfold.cli.dotted import DottedCommand
from eightfold.errors import EightfoldError, one_line

_LISTS = ("--api-key", "--served-model-name", "--lora-modules", *vllm_flags.NO_EFFECT_LISTS)
# A config file may leave any other flag blank, which means its default. For these the default is no guard.
_GUARDS = ("--api-key", "--ssl-certfile", "--ssl-keyfile")
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)([.+][^=\s]*)?(?:=(.*))?", re.DOTALL)
# A key with a slash is base64, so no dash, dot or underscore follows that. In a model's name one does.
_HUB_NAME = re.compile(r"\w[\w.-]*/\w+[_.-][\w.-]+")


class _Given(NamedTuple):
    flag: str
    values: list[str]


class _Loose(NamedTuple):
    """A value that belongs to no flag."""

    value: str
    flag_before: str | None


class ServeCommand(DottedCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [option for option in self.get_params(ctx) if getattr(option, "is_flag", False)]
        switches = {name for option in options for name in (*option.opts, *option.secondary_opts)}
        return super().parse_args(ctx, translate(args, switches | set(vllm_flags.NO_EFFECT_SWITCHES)))


def translate(arguments: list[str], switches: set[str]) -> list[str]:
    typed, loose = _split(arguments, switches)
    given = typed
    for flag, values in [entry for entry in typed if entry.flag == "--config"]:
        if not values:
            raise EightfoldError(f"{flag} needs a YAML file.")
        named = {entry.flag for entry in given} | ({"--model"} if loose else set())
        given = [entry for entry in _read_config(values[0], switches) if entry.flag not in named] + given
    models = _find_model(typed, loose, [entry for entry in given if entry.flag == "--model"])

    result = []
    for flag, values in given:
        if flag not in ("--config", "--model") and not vllm_flags.judge(flag, values):
            # A short flag takes no "=", but for the dotted ones.
            joined = flag.startswith("--") or "." in flag
            written = ([f"{flag}={value}"] if joined else [flag, value] for value in values)
            result += [part for parts in written for part in parts] or [flag]
            if not values and not _is_switch(flag, switches):
                break  # the parser refuses it, and must find no next flag to take for its value
    return [*models, *result]


def _find_model(typed: list[_Given], loose: list[_Loose], model_flags: list[_Given]) -> list[str]:
    """MODEL, in a list that is empty if there is none. No error quotes a value, which may be a key."""
    flagged = [value for entry in model_flags for value in entry.values]
    long_lists = [entry for entry in typed if entry.flag in _LISTS and len(entry.values) > 1]
    if long_lists and not (loose or flagged):  # the list has swallowed the MODEL that followed it
        loose = [_Loose(long_lists[-1].values.pop(), long_lists[-1].flag)]
    if len(loose) + len(flagged) > 1:
        raise EightfoldError("More than one value follows no flag. Only MODEL may.")
    for value, flag_before in loose:
        is_folder = os.path.isdir(os.path.expanduser(value))  # noqa: PTH111, PTH112 (these never raise)
        if flag_before == "--api-key" and not (is_folder or _HUB_NAME.fullmatch(value)):
            raise EightfoldError(
                f"MODEL is missing, or cannot be told from a value of {flag_before}. "
                "Put it first: eightfold serve MODEL [FLAGS]."
            )
    return [entry.value for entry in loose] + flagged


def _usual(name: str) -> str:
    name = name.replace("_", "-")
    return vllm_flags.OTHER_SPELLINGS.get(name, name)


def _is_switch(name: str, switches: set[str]) -> bool:
    return name in switches or name.startswith("--no-") or bool(re.fullmatch(r"-O\d", name))


def _split(arguments: list[str], switches: set[str]) -> tuple[list[_Given], list[_Loose]]:
    """The flags, and the values that belong to none."""
    given, loose, wanted = list[_Given](), list[_Loose](), 0
    for argument in arguments:
        if match := _FLAG.fullmatch(argument):
            name, path, value = _usual(match[1]), match[2] or "", match[3]
            given.append(_Given(name + path, [] if value is None else [value]))
            complete = _is_switch(name, switches) or value is not None
            wanted = 0 if complete else len(arguments) if name in _LISTS else 1
        elif wanted:
            given[-1].values.append(argument)
            wanted -= 1
        elif argument != "--":
            loose.append(_Loose(argument, given[-1].flag if given else None))
    return given, loose


def _read_config(name: str, switches: set[str]) -> Iterator[_Given]:
    import yaml

    try:
        # Every scalar stays text, or a key of 0123 would be read as octal and a name of 3.10 as 3.1.
        content = Path(name).expanduser().read_bytes()
        texts, typed = yaml.load(content, yaml.BaseLoader), yaml.safe_load(content)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = re.sub(r" ?['\"].*", "", error.problem or "")  # and so may what the problem quotes
        raise EightfoldError(
            f"Line {line} of {name} is not valid YAML: {problem}. A value with punctuation may need quotes."
        ) from None
    except (ValueError, KeyError):  # from a tag such as !!int, whose error quotes the value
        raise EightfoldError(f"{name} has a value that YAML cannot read. It may need quotes.") from None
    except (OSError, RecursionError, yaml.YAMLError) as error:
        raise EightfoldError(f"Cannot read {name}: {one_line(error)}") from None
    if not isinstance(typed, dict | None):
        raise EightfoldError(f"{name} should hold a flag and its value on each line, such as `port: 8000`.")
    for key, value in (typed or {}).items():
        head, dot, path = str(key).lstrip("-").partition(".")
        short = (
            _usual(f"-{head}") if head in ("tp", "cc") or f"-{head}" in vllm_flags.OTHER_SPELLINGS else None
        )
        flag, text = (short or _usual(f"--{head}")) + dot + path, texts.get(key, value)
        if flag == "--config":
            raise EightfoldError(f"{name} names another config file. Give --config once for each file.")
        if flag in _GUARDS:
            _require_text(value, f"In {name}, {key}")
        if value is None or value == []:
            continue
        if flag in switches or (isinstance(value, bool) and flag not in _LISTS and not dot):
            if not isinstance(value, bool):
                raise EightfoldError(f"In {name}, {key} should be true or false.")
            yield _Given(flag if value else _opposite(flag), [])
        elif flag in _LISTS:
            pairs = zip(text, value, strict=True) if isinstance(value, list) else [(text, value)]
            yield _Given(flag, [_written(*pair) for pair in pairs])
        else:
            yield _Given(flag, [_written(text, value)])


def _require_text(value: Any, where: str) -> None:
    """YAML reads `#abc` and `&abc` as nothing, and `{abc}` as a mapping."""
    items = value if isinstance(value, list) and value else [value]
    if any(isinstance(item, dict | list | None) for item in items):
        raise EightfoldError(
            f"{where} is empty or is not text. If it starts with punctuation such as #, put it in quotes. "
            "To do without it, remove the line."
        )


def _opposite(flag: str) -> str:
    return flag.replace("--no-", "--", 1) if flag.startswith("--no-") else flag.replace("--", "--no-", 1)


def _written(text: Any, value: Any) -> str:
    return text if isinstance(text, str) else json.dumps(value, default=str)
