"""Spells the numbers of a range, with few enough digits that a model cannot run on."""

from __future__ import annotations

import json
import math
from fractions import Fraction

from corral.core.errors import Unsupported
from corral.grammar.json_schema.schema import Number, exact
from corral.grammar.json_schema.variants import Variant
from corral.grammar.notations.lark import HEADER, Lark, TooIntricate, rehearse

WHOLE_DIGITS = 19
PLACES = 15
# The most digits on either side of the point that a bound can ask for.
_WIDEST = 40
# A double holds this many exactly, so a multiple is still one when it has been parsed.
_EXACT_DIGITS = 15
_LISTED = 1000
_WHOLE = f"-?(?:0|[1-9][0-9]{{0,{WHOLE_DIGITS - 1}}})"
_FREE = rf"{_WHOLE}(?:\.[0-9]{{1,{PLACES}}})?(?:[eE][+-]?[0-9]{{1,2}})?"


def numbers(grammar: Lark, variant: Variant, *, whole: bool) -> list[str]:
    """The alternatives of a rule for the variant's numbers."""
    lows, highs = variant.bounds("Minimum"), variant.bounds("Maximum")
    steps = [part.step for part in variant.parts if part.step]
    if not (lows or highs or steps or whole):
        return [grammar.terminal(f"/{_FREE}/")]
    grammar.budget.spend(100)
    if whole or steps:
        step = _common_multiple(steps + [Fraction(1)] * whole)
    else:
        places = max(_places(exact(bound)) + 1 for bound, _ in lows + highs)
        step = Fraction(1, 10 ** min(max(places, PLACES), _WIDEST))
    places = _places(step)
    digits = max(_EXACT_DIGITS - places, 1) if steps else WHOLE_DIGITS
    if not steps:
        sizes = (len(str(abs(int(bound)))) + 1 for bound, _ in lows + highs)
        digits = max([digits, *(size for size in sizes if size <= _WIDEST)])
    widest = Fraction(10 ** (digits + places) - 1, 10**places)
    low = max([-widest, *(_inside(*bound, step, +1) for bound in lows)])
    high = min([widest, *(_inside(*bound, step, -1) for bound in highs)])
    if places > _WIDEST or low > widest or high < -widest:
        raise Unsupported(
            f"minimum, maximum or multipleOf at {variant.path} needs numbers with too many digits."
            " Use a string with a pattern."
        )
    first, last = math.ceil(low / step), math.floor(high / step)
    if first > last:
        return []
    scale = int(step * 10**places)
    if scale == 1:
        return [grammar.terminal(f"/{_range(first, last, places)}/")]
    try:
        return _multiples(grammar, first, last, scale, places)
    except TooIntricate:
        raise Unsupported(
            f"multipleOf {float(step):g} at {variant.path} cannot be enforced over so wide a"
            f" range. Set a minimum and a maximum that leave at most {_LISTED:,} values."
        ) from None


def _common_multiple(steps: list[Fraction]) -> Fraction:
    numerator = math.lcm(*(step.numerator for step in steps))
    return Fraction(numerator, math.gcd(*(step.denominator for step in steps)))


def _places(number: Fraction) -> int:
    return next((n for n in range(_WIDEST + 1) if 10**n % number.denominator == 0), _WIDEST + 1)


def _inside(bound: Number, exclusive: bool, step: Fraction, direction: int) -> Fraction:
    """The outermost number that is within the bound, also once it is rounded to a double."""
    large = abs(bound) > 2**53
    if step.denominator == 1 or abs(bound) > 10**_WIDEST:
        edge = Fraction(bound) if large else exact(bound)
        return edge + Fraction(direction * exclusive, 10 * edge.denominator)
    if exclusive or large:
        return exact(math.nextafter(bound, direction * math.inf))
    return exact(bound)


def _multiples(grammar: Lark, first: int, last: int, scale: int, places: int) -> list[str]:
    """From `first` to `last` times `scale`, counted in units of the last place."""
    if last - first < _LISTED:
        grammar.budget.spend(4 * (last - first))
        listed = (_decimal(count * scale, places) for count in range(first, last + 1))
        return [grammar.terminal(f"/{'|'.join(listed)}/")]
    if grammar.portable:
        return [grammar.terminal(f"/{_range(first * scale, last * scale, places)}/")]
    if places == 0:
        return _whole_multiples(grammar, first * scale, last * scale, scale)
    if 10**places % scale or 10**places // scale > _LISTED:
        raise TooIntricate
    fractions = "|".join(_decimal(units, places)[1:] for units in range(0, 10**places, scale))
    within = _range(first * scale, last * scale, places)
    return [grammar.terminal(f"/{within}/ & /-?[0-9]+(?:{fractions})/")]


def _whole_multiples(grammar: Lark, low: int, high: int, step: int) -> list[str]:
    """Only llguidance's own schema compiler can count remainders, and it cannot read a sign."""
    found = []
    for sign, least, most in (("", max(low, 0), high), ("-", max(-high, step), -low)):
        if least <= most:
            schema = {"type": "integer", "minimum": least, "maximum": most, "multipleOf": step}
            text = json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
            if not rehearse(f"{HEADER}start: %json {text}", grammar.budget):
                raise TooIntricate
            rule = grammar.verbatim(f"@: %json {text}")
            found.append(f"{grammar.terminal(json.dumps(sign))} {rule}" if sign else rule)
    return found


def _decimal(units: int, places: int) -> str:
    """A regex for one number, with or without its trailing zeros."""
    whole, rest = divmod(abs(units), 10**places)
    fraction = f"{rest:0{places}}".rstrip("0")
    if fraction:
        tail = rf"\.{fraction}0{{0,{places - len(fraction)}}}"
    else:
        tail = rf"(?:\.0{{1,{places}}})?" if places else ""
    return f"{'-' * (units < 0)}{whole}{tail}"


def _range(low: int, high: int, places: int) -> str:
    """A regex for `low` to `high`, counted in units of the last place."""
    options = []
    for sign, least, most in (("", max(low, 0), high), ("-", max(-high, 1), -low)):
        for whole in range(1, len(str(most // 10**places)) + 1):
            width = whole + places
            start = max(least, 10 ** (width - 1) if whole > 1 else 0)
            if start <= (end := min(most, 10**width - 1)):
                options.append(sign + _digits(f"{start:0{width}}", f"{end:0{width}}", whole))
    return "|".join(options)


def _digits(low: str, high: str, whole: int) -> str:
    """Digits from `low` to `high`, with a point after `whole` of them. Digits left off are 0."""
    if not low:
        return ""
    if not low.strip("0") and not high.strip("9"):
        if whole < 0:
            return f"[0-9]{{0,{len(low)}}}"
        fraction = rf"(?:\.[0-9]{{1,{len(low) - whole}}})?" if len(low) > whole else ""
        return f"[0-9]{{{whole}}}{fraction}"
    zeros, nines = "0" * (len(low) - 1), "9" * (len(low) - 1)
    first, last = int(low[0]), int(high[0])
    if first == last:
        options = [low[0] + _digits(low[1:], high[1:], whole - 1)]
    else:
        options = []
        if low[1:] != zeros:
            options.append(low[0] + _digits(low[1:], nines, whole - 1))
            first += 1
        if high[1:] != nines:
            options.append(high[0] + _digits(zeros, high[1:], whole - 1))
            last -= 1
        if first <= last:
            options.append(f"[{first}-{last}]" + _digits(zeros, nines, whole - 1))
    regex = (r"\." if whole == 0 else "") + f"(?:{'|'.join(options)})"
    return f"(?:{regex})?" if whole <= 0 and not low.strip("0") else regex
