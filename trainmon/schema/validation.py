"""Field types that settings share, and pydantic's errors as one plain line."""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from trainmon.schema.errors import ConfigError, suggest
from trainmon.utils.patterns import Pattern

T = TypeVar("T")


def as_list(value: Any) -> Any:
    """One item may stand for a list of it."""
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
    """Frozen settings that refuse an unknown key and suggest the nearest known one."""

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
    """`build()`, with a validation error turned into a ConfigError."""
    try:
        return build()
    except ValidationError as error:
        raise ConfigError(_describe(error.errors()[0])) from None


def _describe(problem: Any) -> str:
    # Pydantic puts the members of a union into the location; users know nothing of those.
    parts = [part for part in problem["loc"] if isinstance(part, int) or re.fullmatch(r"[\w.:*]+", part)]
    where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts if part != "msprobe")
    value = problem["input"]
    if problem["type"] == "value_error":
        what = str(problem["ctx"]["error"])
    elif problem["type"] == "literal_error" and isinstance(value, str):
        what = f"unknown value {value!r}" + suggest(value, re.findall(r"'(\w+)'", problem["ctx"]["expected"]))
    elif problem["type"] == "missing":
        what = "is required"
    elif problem["type"] == "too_short":
        what = "should not be empty"
    else:
        expected = re.sub(r" or instance of \w+|, unable to parse.*| for <class.*", "", problem["msg"])
        expected = expected.removeprefix("Input ").replace("valid ", "").replace("tuple", "list")
        what = f"{expected.replace('a integer', 'an integer')}, not {reprlib.repr(value)}"
    return f"{where.removeprefix('.')}: {what}" if where else what
