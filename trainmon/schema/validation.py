"""This module defines the field types that settings share, and turns pydantic's errors into one plain line."""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from trainmon.schema.errors import ConfigError, suggest
from trainmon.utils.patterns import Pattern

T = TypeVar("T")


def as_list(value: Any) -> Any:
    """Wrap a single item in a list, and return a list, tuple, set or range unchanged."""
    return value if isinstance(value, list | tuple | set | frozenset | range) else [value]


def without_repeats(items: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_not_bool)]
Positive = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_not_bool)]
Name = Annotated[str, AfterValidator(lambda text: Pattern(text).text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]


class Settings(BaseModel):
    """`Settings` is a frozen model that rejects an unknown key and suggests the closest known key."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, content: Any) -> Any:
        for key in content if isinstance(content, Mapping) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}{suggest(str(key), cls.known_keys())}")
        return content


def validated(build: Callable[[], T]) -> T:
    """Return `build()`, raising a `ConfigError` in place of pydantic's `ValidationError`."""
    try:
        return build()
    except ValidationError as error:
        raise ConfigError(_describe(error.errors()[0])) from None


# This table says what a value should be, by the prefix of pydantic's error type. The error's context fills the fields.
_EXPECTED = {
    "bool_": "be a boolean",
    "int_from_float": "be an integer, got a number with a fractional part",
    "int_": "be an integer",
    "float_": "be a number",
    "finite_number": "be a finite number",
    "string_": "be a string",
    "path_": "be a path",
    "tuple_": "be a list",
    "dict_": "be a dictionary",
    "model_": "be a dictionary",
    "literal_error": "be {expected}",
    "greater_than_equal": "be greater than or equal to {ge:.19g}",
    "greater_than": "be greater than {gt:.19g}",
    "less_than_equal": "be less than or equal to {le:.19g}",
    "less_than": "be less than {lt:.19g}",
    "too_long": "have at most {max_length} items",
}


def _describe(problem: Any) -> str:
    # Pydantic adds the alternatives of a union to the location, but those mean nothing to users.
    keys = [key for key in problem["loc"] if isinstance(key, int) or re.fullmatch(r"[\w.:*]+", key)]
    where = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys if key != "msprobe")
    kind, value, context = problem["type"], problem["input"], problem.get("ctx", {})
    if kind == "value_error":
        what = str(context["error"])
    elif kind == "literal_error" and isinstance(value, str):
        what = f"unknown value {value!r}" + suggest(value, re.findall(r"'(\w+)'", context["expected"]))
    elif kind in ("missing", "too_short"):
        what = "is required" if kind == "missing" else "should not be empty"
    else:
        expected = next((text for prefix, text in _EXPECTED.items() if kind.startswith(prefix)), "be something else")
        what = f"should {expected.format(**context)}, not {reprlib.repr(value)}"
    return f"{where.removeprefix('.')}: {what}" if where else what
