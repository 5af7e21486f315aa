"""A pattern for each value of `format` that has a known meaning. Any other format is only an annotation.

Each pattern holds the usual spellings, all of which pydantic takes. llguidance's own patterns also hold
strings that validators refuse, such as February 29 of any year.
"""

import re
import zoneinfo
from functools import cache

_HEX = "[0-9a-fA-F]"

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_MONTH_AND_DAY}|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
# RFC 3339 lets a duration skip no unit between two others. The counts of digits keep it within a timedelta.
_SECONDS = r"\d{1,9}S"
_MINUTES = rf"\d{{1,7}}M({_SECONDS})?"
_DURATION_TIME = rf"T(\d{{1,5}}H({_MINUTES})?|{_MINUTES}|{_SECONDS})"
_DAYS = r"\d{1,8}D"
_MONTHS = rf"\d{{1,6}}M({_DAYS})?"
_DURATION = rf"P((\d{{1,6}}Y({_MONTHS})?|{_MONTHS}|{_DAYS})({_DURATION_TIME})?|{_DURATION_TIME}|\d{{1,6}}W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_IPV4_INTERFACE = rf"{_IPV4}(/(3[0-2]|[12]?\d))?"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    if most == 0:
        return ""
    groups = f"{_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}"
    return groups if least else f"({groups})?"


def _one_of(*patterns: object) -> str:
    return f"({'|'.join(map(str, patterns))})"


_IPV6 = _one_of(_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8)))
_IPV6_INTERFACE = rf"{_IPV6}(/(12[0-8]|1[01]\d|[1-9]?\d))?"


def _ipv4_networks(whole_octets: int) -> str:
    """The bits after a network's prefix are zero. These prefixes end in the octet after the whole ones."""
    zeros = r"\.0" * (3 - whole_octets)
    endings = []
    for bits in range(1, 9):
        octet = _OCTET if bits == 8 else _one_of(*range(0, 256, 2 ** (8 - bits)))
        endings.append(f"{octet}{zeros}/{8 * whole_octets + bits}")
    return rf"({_OCTET}\.){{{whole_octets}}}{_one_of(*endings)}"


_IPV4_NETWORK = _one_of(r"0\.0\.0\.0/0", *map(_ipv4_networks, range(4)))
_IPV6_NETWORK = _one_of(
    f"{_IPV6}/128", *(f"{_groups(left, left)}::/{_one_of(*range(16 * left, 128))}" for left in range(8))
)

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_PLAIN_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,31}"  # two hyphens would mark an encoded label
_MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_MAIL_WORD}(\.{_MAIL_WORD})*@({_LABEL}\.)+[a-zA-Z]{{2,63}}"

_ESCAPED = f"%{_HEX}{{2}}"
_PATH_CHARACTER = f"([a-zA-Z0-9._~!$&'()*+,;=:@-]|{_ESCAPED})"
_PATH = f"(/{_PATH_CHARACTER}*)*"
_USER = f"(([a-zA-Z0-9._~!$&'()*+;=:-]|{_ESCAPED})+@)?"
_PORT = r"(:(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5]))?"
# A name's last label starts with a letter, or parsers would take the name for an address.
_HOST = rf"((\w+(-\w+)*\.)*[a-zA-Z]\w*(-\w+)*|{_IPV4}|\[{_IPV6}\]){_PORT}"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_QUERY = rf"(\?({_PATH_CHARACTER}|[/?])*)?(#({_PATH_CHARACTER}|[/?])*)?"
_URI = f"{_SCHEME}(//{_USER}{_HOST}{_PATH}|(/|///)?{_PATH_CHARACTER}+{_PATH}){_QUERY}"
_RELATIVE_URI = f"/?(([a-zA-Z0-9._~!$&'()*+,;=@-]|{_ESCAPED})+{_PATH})?{_QUERY}"
_JSON_POINTER = "(/([^/~]|~[01])*)*"

# Regular expressions nest, so this is a part of them: one level of groups, and the usual ranges.
_REGEX_CLASS = r"\[\^?(a-z|A-Z|0-9|a-f|A-F|1-9|[\w.,:;@%+/ ]|\\[dws.\\-])+-?\]"
_REGEX_ATOM = rf"[^\\^$|?*+()\[\]{{}}]|\\[dDwWsSnrt\\^$|?*+()\[\]{{}}./-]|{_REGEX_CLASS}"
_REGEX_COUNT = r"([?*+]\??|\{\d{1,2},?\}|\{\d,[1-9]\d\}|\{(0,\d|1,[1-9]|2,[2-9]|3,[3-9]|4,[4-9])\})?"
_REGEX_PIECE = rf"({_REGEX_ATOM}){_REGEX_COUNT}|[|^$]|\\b"
_REGEX = rf"({_REGEX_PIECE}|\((\?:)?({_REGEX_PIECE})*\){_REGEX_COUNT})*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


# The formats of the JSON Schema standard.
STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "idn-hostname": rf"{_PLAIN_LABEL}(\.{_PLAIN_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "iri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE_URI}",
    "iri-reference": f"{_URI}|{_RELATIVE_URI}",
    "uri-template": rf"([a-zA-Z0-9._~!$&()*+,;=:@/?#-]|{_ESCAPED}|\{{[+#./;?&]?\w+\*?(,\w+\*?)*\}})*",
    "uuid": _uuid(_HEX, _HEX),
    "json-pointer": _JSON_POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_JSON_POINTER})",
    "regex": _REGEX,
}
_OTHER_FORMATS = {
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "multi-host-uri": f"{_SCHEME}//{_USER}{_HOST}(,{_HOST})*{_PATH}{_QUERY}",
    "name-email": rf"{_EMAIL}|[\w'-]+( [\w'-]+)* <{_EMAIL}>",
}


def format_pattern(name: str) -> str | None:
    pattern = _time_zones() if name == "zoneinfo" else STANDARD_FORMATS.get(name) or _OTHER_FORMATS.get(name)
    return pattern and f"^({pattern})$"


@cache
def _time_zones() -> str:
    names = zoneinfo.available_timezones() - {"localtime"} | {"UTC"}
    return "|".join(map(re.escape, sorted(names)))
