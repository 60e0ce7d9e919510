"""The base of every model that is read from a user's file, and its error messages."""

import difflib
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from byways.cluster.errors import ConfigError
from byways.cluster.units import NO_UNITS, FieldUnit, quantity, whole_number

_Model = TypeVar("_Model", bound=BaseModel)


class Section(BaseModel):
    """A group of settings, read as people write them.

    Keys and choices may be in any letter case, numbers go through `units`, and a list of one may
    be written as its item.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidy_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {str(key).lower(): value for key, value in data.items()}

    @field_validator("*", mode="before")
    @classmethod
    def _tidy_value(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        kinds = [*_kinds(field.annotation), *field.metadata]
        if isinstance(value, str | dict) and (list in kinds or tuple in kinds):
            value = [value]
        return _tidied(value, kinds)


def _kinds(annotation: Any) -> list[Any]:
    """Everything that a type is built from, such as `list`, `Literal` and `int`."""
    inner = (kind for part in get_args(annotation) for kind in _kinds(part))
    return [get_origin(annotation) or annotation, *inner]


def _tidied(value: Any, kinds: list[Any]) -> Any:
    is_number = int in kinds or float in kinds
    if isinstance(value, list):
        return [_tidied(item, kinds) for item in value]
    if isinstance(value, dict) and dict in kinds:
        return {str(name).lower(): _tidied(item, kinds) for name, item in value.items()}
    if isinstance(value, bool) and is_number:
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    if Literal in kinds:
        return int(value) if value.isdecimal() else value.strip().lower()
    return _number(value, kinds) if is_number else value


def _number(text: str, kinds: list[Any]) -> float:
    unit = next((kind for kind in kinds if isinstance(kind, FieldUnit)), None)
    if int in kinds:
        return whole_number(text, unit.units if unit else NO_UNITS)
    return unit.read(text) if unit else quantity(text)


def validated(model: type[_Model], settings: Mapping[str, Any]) -> _Model:
    """Checks a workload, a chip or a scenario, and names every key that is wrong.

    A key with no value keeps its default, as in the configuration.
    """
    given = {
        key: value
        for key, value in settings.items()
        if value is not None or key not in model.model_fields
    }
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = (_explain(problem, list(model.model_fields)) for problem in error.errors())
        raise ConfigError("; ".join(problems)) from None


def reason_for(problem: ErrorDetails) -> str:
    """Pydantic's message, in the terms of a YAML file."""
    reason = problem["msg"].removeprefix("Value error, ")
    return reason.replace("Input should be", "expected").replace("valid tuple", "valid list")


def _explain(problem: ErrorDetails, keys: list[str]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        near = difflib.get_close_matches(key, keys, n=3) or keys
        return f"there is no key {key!r}; valid are {', '.join(near)}"
    if problem["type"] == "missing":
        return f"{key} is missing"
    if not key:
        return reason_for(problem)
    return f"{key} is {problem['input']!r}: {reason_for(problem)}"
