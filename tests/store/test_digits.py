import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmon.sinks.digits import format_values


def spelt(values, digits, is_exact=False):
    texts = format_values(np.array(values, float), digits, np.full(len(values), is_exact), np.arange(len(values)))
    return [text.decode() for text in texts]


@pytest.mark.parametrize("digits", [1, 3, 9, 12, 13, 16, 17])
def test_numbers_of_every_size_have_the_digits_that_python_gives(digits):
    generator = np.random.default_rng(0)
    values = generator.normal(size=3000) * 10.0 ** generator.integers(-320, 308, 3000)
    found, expected = np.array(spelt(values, digits), float), np.array([f"{v:.{digits}g}" for v in values], float)
    # With twelve digits, a value within a rounding error of halfway may go either way.
    assert (found != expected).sum() <= (5 if digits == 12 else 0)
    np.testing.assert_allclose(found, expected, rtol=10.0 ** (1 - digits))


@given(value=st.floats(allow_nan=False), digits=st.integers(1, 17))
def test_any_number_is_within_half_its_last_digit(value, digits):
    (text,) = spelt([value], digits)
    assert float(text) == pytest.approx(value, rel=0.5001 * 10.0 ** (1 - digits) + 3e-16, abs=5e-324) or (
        text == f"{value:.{digits}g}"
    )


def test_words_whole_numbers_and_exact_ones():
    values = [math.nan, math.inf, -math.inf, 0.0, 1.0, -250.0, 0.99996, 1e-30, 1.7976e308]
    assert spelt(values, 3) == ["nan", "inf", "-inf", "0", "1", "-250", "1", "1e-30", "1.8e+308"]
    assert spelt([2**32 - 1], 3, is_exact=True) == ["4294967295"]
    assert spelt([], 3) == []


def test_runs_of_values_stay_together():
    values = np.array([1, 0.5, math.nan, 20, -math.inf, 1e-30])
    assert format_values(values, 9, np.zeros(6, bool), np.array([2, 3, 5])) == [b"1,0.5,nan", b"20", b"-inf,1e-30"]
