"""A spreadsheet's cell as the text that its number format shows, with English names and separators."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_PART = re.compile(
    r"""
    "[^"]*" | [\\_*].                                          # quoted or escaped text, or a spacer
    | \[[^\]]*\]                                               # a colour, a condition, a currency or elapsed time
    | (?=\.?[#0?]) [#0?,]* (?:\.[#0?]*,*)? (?:E[+-]0+)?        # a number
    | AM/PM | General | ([ymdhs])\1* | .
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARE = {
    "<=": operator.le,
    ">=": operator.ge,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}  # each reader's system decides on these
_DAY_ZERO = datetime(1899, 12, 30)


def as_shown(value: Any, format: str) -> str:
    """A fraction is given as a decimal, and a date with a code that is not known here as in ISO 8601."""
    if isinstance(value, str):
        return re.sub(r"_x(00[01][\dA-F]|005F)_", lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    parts = (part[0] for part in _PART.finditer(_LOCAL_DATES.get(format, format)))
    sections: list[list[str]] = [[]]  # for positive numbers, then any for negative ones and for zero
    for part in parts:
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    if isinstance(value, date | time | timedelta):
        return _show_moment(value, sections[0])
    if _CONDITION.search(format):
        chosen = next((section for section in sections if _holds(section, value)), ["General"])
    elif value < 0 and sections[1:2] not in ([], [["@"]]):
        return _show_number(-value, sections[1])
    else:
        chosen = sections[2 if value == 0 and sections[2:] else 0]
    return "-" * (value < 0) + _show_number(abs(value), chosen)


def _holds(section: list[str], value: float) -> bool:
    return all(_COMPARE[match[1]](value, float(match[2])) for match in map(_CONDITION.fullmatch, section) if match)


def _literal(part: str) -> str:
    if part.startswith("[$"):  # a currency, and then a locale
        return part[2:-1].partition("-")[0]
    return "" if part[0] in "_*[" else part.removeprefix("\\").strip('"')


def _show_number(value: float, parts: list[str]) -> str:
    general, patterns = f"{value:.15g}".upper(), [part for part in parts if re.match(r"\.?[#0?]", part)]
    if len(patterns) > 1 and "/" in parts:  # a fraction
        return general
    number = Decimal(general) * 100 ** parts.count("%")
    groups = _in_groups(_digits(number, "".join(patterns)), patterns) if patterns else []
    shown = (
        groups.pop(0) if part in patterns else general if part.lower() in ("general", "@") else _literal(part)
        for part in parts
    )
    return "".join(shown).strip()


def _in_groups(digits: str, patterns: list[str]) -> list[str]:
    """The digits for each pattern of a format such as (###) ###-#### or # ##0.00. They fill it from the point."""
    if len(patterns) == 1:
        return [digits]
    whole, point, decimals = digits.partition(".")
    last = next((index for index, pattern in enumerate(patterns) if "." in pattern), len(patterns) - 1)
    groups = [""] * len(patterns)
    for index in range(last, -1, -1):
        cut = max(len(whole) - len(patterns[index].partition(".")[0].rstrip(",")), 0) if index else 0
        whole, groups[index] = whole[:cut], whole[cut:]
    groups[last] += point
    for index in range(last, len(patterns)):
        cut = len(patterns[index].rpartition(".")[2]) if index < len(patterns) - 1 else len(decimals)
        groups[index], decimals = groups[index] + decimals[:cut], decimals[cut:]
    return groups


def _digits(number: Decimal, pattern: str) -> str:
    mantissa, _, exponent = pattern.upper().partition("E")
    whole, _, decimals = mantissa.rstrip(",").partition(".")
    if exponent:
        return f"{float(number):.{len(decimals)}E}"
    number /= 1000 ** (len(mantissa) - len(mantissa.rstrip(",")))  # for each comma at the end
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    integer, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    return integer.lstrip("0").rjust(whole.count("0"), "0") + "." * bool(fraction) + fraction


def _show_moment(value: date | time | timedelta, parts: list[str]) -> str:
    if isinstance(value, timedelta):
        at = _DAY_ZERO + value
    else:
        at = datetime.combine(_DAY_ZERO, value) if isinstance(value, time) else datetime.fromisoformat(str(value))
    codes, seconds = [part.lower() for part in parts], round((at - _DAY_ZERO).total_seconds())
    hour = (at.hour - 1) % 12 + 1 if "am/pm" in codes else at.hour
    numbers = {"d": at.day, "m": at.month, "h": hour, "n": at.minute, "s": at.second}
    shown = {code * width: f"{number:0{width}}" for code, number in numbers.items() for width in (1, 2)}
    names = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}
    shown |= {code: at.strftime(directive) for code, directive in names.items()}
    elapsed = {"h": seconds // 3600, "m": seconds // 60, "s": seconds}
    shown |= {f"[{code * width}]": f"{count:0{width}}" for code, count in elapsed.items() for width in (1, 2)}
    units = [(index, code.strip("[")[0]) for index, code in enumerate(codes) if code in shown]
    for place, (index, _) in enumerate(units):  # an m after hours or before seconds is minutes
        neighbours = [unit for _, unit in units[max(place - 1, 0) : place + 2]]
        if codes[index] in ("m", "mm") and (neighbours[0] == "h" or neighbours[-1] == "s"):
            codes[index] = "n" * len(codes[index])
    if any(
        code[0].isascii() and (code[0].isalnum() or code[:2] == ".0") and code not in {*shown, "t", "z"}
        for code in codes
    ):
        return str(value).removesuffix(" 00:00:00")
    return "".join(shown.get(code, _literal(part)) for code, part in zip(codes, parts, strict=True))
