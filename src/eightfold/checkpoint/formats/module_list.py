"""The lists of modules in quantization configs: ignore lists and targets, in each tool's own syntax."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

_REGEX_PREFIX = "re:"
_PLAIN_NAME = re.compile(r"\w+(\.\w+)*")


@dataclass(frozen=True)
class ModuleList:
    # A name matches any run of whole dotted parts: `mlp.gate` is in `layers.1.mlp.gate`, not `mlp.gate_proj`.
    names: tuple[str, ...] = ()
    regexes: tuple[str, ...] = ()  # matched from the start of a module's name

    def __contains__(self, module: str) -> bool:
        if any(regex.match(module) for regex in self._compiled):
            return True
        if not self.names:
            return False
        parts = module.split(".")
        runs = (".".join(parts[start:stop]) for start, stop in combinations(range(len(parts) + 1), 2))
        return not self._name_set.isdisjoint(runs)

    @cached_property
    def _name_set(self) -> frozenset[str]:
        """A list may name every one of a model's 45,000 expert projections."""
        return frozenset(self.names)

    @cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        # The tensors decide what is quantized, so an invalid regex is skipped and does not stop loading.
        return [re.compile(regex) for regex in self.regexes if _is_regex(regex)]


EVERY_MODULE = ModuleList(regexes=("",))


def read_modules(value: object, *, globs: bool = False) -> ModuleList:
    """An entry is a name, `re:` and a regex, or a pattern.

    A pattern is a glob for ModelOpt and Quark (`globs`), and a regex for Transformers.
    """
    names = []
    regexes = []
    entries = value if isinstance(value, list) else [value]
    for entry in entries:
        if not entry or not isinstance(entry, str):
            continue
        if entry.startswith(_REGEX_PREFIX):
            regexes.append(entry.removeprefix(_REGEX_PREFIX))
        elif _PLAIN_NAME.fullmatch(entry):
            names.append(entry)
        elif globs or not _is_regex(entry):
            regexes.append(_any_run(_glob_as_regex(entry)))
        else:
            regexes.append(_any_run(entry))
    return ModuleList(tuple(names), tuple(regexes))


def substrings(entries: list[str] | None) -> ModuleList:
    """The modules whose names contain any of `entries`, which is how AutoAWQ reads its list."""
    return ModuleList(regexes=tuple(f".*{re.escape(entry)}" for entry in entries or ()))


def _any_run(regex: str) -> str:
    """Matches where `regex` covers a run of whole dotted parts."""
    return rf"(?:.*\.)?(?:{regex})(?:$|\.|(?<=\.))"


def _glob_as_regex(glob: str) -> str:
    """The glob as a regex without the end anchor, which Python 3.14 spells in lower case."""
    return fnmatch.translate(glob).removesuffix(r"\Z").removesuffix(r"\z")


def _is_regex(text: str) -> bool:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError):
        return False
    return True
