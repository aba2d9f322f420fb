"""Lark terminals for the numbers between two bounds, with or without an exponent."""

import re
from decimal import Decimal

_WHOLE = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
# The digits are limited to a double's, so that a number which needs an exponent to be in bounds must get to one.
_MANTISSA = r"/[1-9](?:\.[0-9]{1,16})?/"


def spell_numbers(low: Decimal | None, high: Decimal | None, whole: bool) -> str:
    """Returns a terminal for the numbers from `low` to `high` inclusive. A `whole` number has only digits."""
    if low is None and high is None and not whole:
        return f"/-?{_WHOLE}{_FRACTION}(?:[eE][+-]?[0-9]+)?/"
    zero = Decimal(0)
    options = []
    if high is None or high >= 0:
        options.append(_magnitudes(max(low or zero, zero), high, whole))
    least = max((high or zero).copy_negate(), Decimal(1) if whole else zero)  # -0.0 is a float, but -0 is no integer
    if low is None or low.copy_negate() >= least:
        options.append(f'"-" {_magnitudes(least, None if low is None else low.copy_negate(), whole)}')
    return f"({' | '.join(options)})"


def _magnitudes(low: Decimal, high: Decimal | None, whole: bool) -> str:
    plain = [f"/{_WHOLE}{'' if whole else _FRACTION}/"]
    scientific = [f"({_MANTISSA} /[eE][+-]?[0-9]{{1,3}}/)"]
    if low:
        plain.append(_plain_above(low, or_equal=True))
        scientific.append(_scientific_above(low, or_equal=True))
    if high is not None:
        plain.append(f"~{_plain_above(high)}")
    if high:
        scientific.append(f"~{_scientific_above(high)}")
    notations = [plain] if whole or high == 0 else [plain, scientific]
    return f"({' | '.join(' & '.join(conditions) for conditions in notations)})"


def _plain_above(bound: Decimal, or_equal: bool = False) -> str:
    """Among the numbers that have no sign and no exponent, matches those above the bound."""
    whole, _, fraction = f"{bound.copy_abs():f}".partition(".")
    longer = f"/[0-9]{{{len(whole) + 1}}}.*/"
    return f"({longer} | /[0-9]{{{len(whole)}}}.*/ & /{_sorts_after(whole, fraction, or_equal)}/)"


def _scientific_above(bound: Decimal, or_equal: bool = False) -> str:
    """Among the numbers that have a mantissa and an exponent, matches those above the bound."""
    mantissa, _, written = f"{bound:e}".partition("e")
    whole, _, fraction = mantissa.partition(".")
    exponent = int(written)
    if exponent >= 0:
        greater = rf"/\+?0*/ (/{_WHOLE}/ & {_plain_above(Decimal(exponent))})"
    else:
        greater = rf"(/\+?[0-9]+/ | /-0*/ (/{_WHOLE}/ & ~{_plain_above(Decimal(-exponent), or_equal=True)}))"
    sign = "[+-]?"
    if exponent:
        sign = "-" if exponent < 0 else r"\+?"
    same = f"/[eE]{sign}0*{abs(exponent)}/"
    return f"({_MANTISSA} /[eE]/ {greater} | ({_MANTISSA} & /{_sorts_after(whole, fraction, or_equal)}/) {same})"


def _sorts_after(whole: str, fraction: str, or_equal: bool) -> str:
    """Matches digits that are greater at the first place where they differ from these."""
    fraction = fraction.rstrip("0")
    options = []
    same = ""  # matches the digits so far
    for piece in re.findall("0+|.", f"{whole}.{fraction}"):  # a double may have hundreds of zeros in a row
        if piece == ".":
            same += r"\."
        elif piece.startswith("0"):
            options.append(f"{same}0{{0,{len(piece) - 1}}}[1-9].*")
            same += f"0{{{len(piece)}}}"
        else:
            if piece != "9":
                options.append(f"{same}[{int(piece) + 1}-9].*")
            same += piece
    if or_equal:
        options.append(f"{same}.*" if fraction else f"{whole}.*")
    else:
        options.append(f"{same}0*[1-9].*")
    return "|".join(options)
