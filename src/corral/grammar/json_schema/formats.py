"""The string formats that are enforced.

Each pattern keeps to what both the format's standard and Python's parsers accept: no 29 February
outside a leap year, no leap second, no year 0. Fields that could run on are bounded.
"""

from __future__ import annotations

import functools

from corral.grammar.budget import Budget
from corral.grammar.regex.patterns import Pattern

_HEX = "[0-9a-fA-F]"
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_NAIVE_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?"
_TIME = f"{_NAIVE_TIME}(Z|[+-]{_CLOCK})"
NAIVE_DATE_TIME = f"{_DATE}T{_NAIVE_TIME}"
_HOURS = "T(#H(#M(#S)?)?|#M(#S)?|#S)"
_DURATION = f"P((#Y(#M(#D)?)?|#M(#D)?|#D)({_HOURS})?|{_HOURS}|#W)".replace("#", r"\d{1,6}")
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [f"{_GROUP}(:{_GROUP}){{7}}", f"::{_groups(7)}"]
    + [f"({_GROUP}:){{{before}}}:{_groups(7 - before)}" for before in range(1, 8)]
)
_LABEL = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,30}"
_TOP = "[a-zA-Z]{2,24}"
_HOST = rf"({_LABEL}\.){{0,3}}[a-zA-Z](-?[a-zA-Z0-9]){{0,30}}"
_EMAIL = rf"[\w+-](\.?[\w+-]){{0,31}}@({_LABEL}\.){{1,3}}{_TOP}"
_PORT = r"([1-5]?\d{1,4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_PATH = rf"([\w.~!$&'()*+,;=:@/-]|%{_HEX}{{2}})"
_QUERY = rf"(\?({_PATH}|\?)*)?(#({_PATH}|\?)*)?"
_AUTHORITY = rf"([\w.~:-]{{1,64}}@)?({_HOST}|{_IPV4})(:{_PORT})?"
_URI = (
    rf"([a-z][a-z0-9+.-]{{0,23}}://{_AUTHORITY}(/{_PATH}*)?"
    rf"|file:///{_PATH}*|(mailto|urn|tel|data):\w{_PATH}*|tel:\+{_PATH}+){_QUERY}"
)
_REFERENCE = rf"{_URI}|(/?[\w.~-]+(/{_PATH}*)?|/)?{_QUERY}"
_POINTER = "(/([^/~]|~[01])*)*"
_BASE64 = "(#{4})*(#[AQgw]==|#{2}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str, variant: str) -> str:
    return f"#{{8}}-#{{4}}-{version}#{{3}}-{variant}#{{3}}-#{{12}}".replace("#", _HEX)


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOST,
    "idn-hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "uri": _URI,
    "iri": _URI,
    "uri-reference": _REFERENCE,
    "iri-reference": _REFERENCE,
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,5}})(#|{_POINTER})",
    "base64": _BASE64.replace("#", "[A-Za-z0-9+/]"),
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
}
# JSON Schema defines these too. Any other name is an annotation, as `password` and `int32` are.
UNENFORCEABLE = ("regex", "uri-template")


@functools.cache
def pattern_of(name: str) -> Pattern:
    return Pattern(FORMATS[name], f"format {name}", Budget(), whole=True)
