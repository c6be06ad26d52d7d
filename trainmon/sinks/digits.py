"""This module formats many numbers at once with a given precision, about five times as fast as `%g`."""

from fractions import Fraction
from functools import cache

import numpy as np
import orjson

# Beyond these limits, float64 has too little precision or range for the arithmetic below.
_MOST_DIGITS, _LARGEST_EXPONENT = 12, 280


def format_values(values: np.ndarray, digits: int, is_exact: np.ndarray, ends: np.ndarray) -> list[bytes]:
    """Format `values` as their shortest text, rounded to `digits` significant digits except where `is_exact`.

    Each result joins with commas the values up to and including an index in `ends`, because creating one object per
    value is expensive.
    """
    if not len(values):
        return []
    rounded = np.where(is_exact, values, _rounded(values, digits))
    text = orjson.dumps(rounded, option=orjson.OPT_SERIALIZE_NUMPY)
    if not (is_finite := np.isfinite(rounded)).all():  # orjson writes NaN and infinities as null.
        text = text.replace(b"null", b"%s") % tuple(b"%.*g" % (min(digits, 17), one) for one in values[~is_finite])
    letters = np.frombuffer(text, np.uint8)[1:].copy()
    letters[-1] = ord(",")
    commas = np.flatnonzero(letters == ord(","))
    letters[commas[ends]] = ord(";")
    whole = commas[letters[commas - 2] == ord(".")]
    whole = whole[letters[whole - 1] == ord("0")]
    letters[whole - 1] = letters[whole - 2] = ord(" ")
    return letters.tobytes().translate(None, b" ").split(b";")[:-1]


def _rounded(values: np.ndarray, digits: int) -> np.ndarray:
    """Return the floats nearest to the rounded decimals, so that their shortest text has no further digits."""
    if digits >= 17:
        return values
    with np.errstate(all="ignore"):
        exponents = np.floor(np.log10(np.abs(values), out=np.zeros(len(values)), where=values != 0))
    is_usual = (np.abs(exponents) <= _LARGEST_EXPONENT) & (digits <= _MOST_DIGITS)
    rounded = values.copy()
    if is_usual.any():
        index = np.where(is_usual, exponents, 0).astype(int) + _LARGEST_EXPONENT
        inverse, head, tail = _last_places(digits).take(index, axis=1)
        with np.errstate(all="ignore"):
            whole = np.rint(values * inverse)
            rounded = whole * head + whole * tail
    if not is_usual.all():
        rounded[~is_usual] = [float(f"{value:.{digits}g}") for value in values[~is_usual].tolist()]
    return rounded


@cache
def _last_places(digits: int) -> np.ndarray:
    """Return, for each decimal exponent, the inverse of the last digit's place value and that value as `head + tail`.

    The head has so few bits that its product with the digits is exact, which leaves only the sum to round.
    """
    columns = []
    for exponent in range(-_LARGEST_EXPONENT, _LARGEST_EXPONENT + 1):
        worth = Fraction(10) ** (exponent + 1 - digits)
        unit = np.spacing(float(worth)) * 2 ** (10**digits).bit_length()
        head = float(worth) // unit * unit
        columns.append((float(1 / worth), head, float(worth - Fraction(head))))
    return np.array(columns).T.copy()
