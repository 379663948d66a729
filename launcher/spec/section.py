"""The base class and field types that every section of the spec shares."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from launcher.errors import suggest
from launcher.spec.plugins import REMEDY, Kind, registered


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("needs a number, not true or false")
    return value


def absolute(path: str) -> str:
    if not path.strip():
        raise ValueError("needs a path")
    return str(Path(path).expanduser().absolute())


def absolute_if_local(name: Any) -> Any:
    """For a field that takes a name on the hub, a folder or a config file."""
    path = Path(absolute(name)) if isinstance(name, str) and name else None
    is_local = isinstance(name, Path) or (path and (path.is_dir() or (path.suffix == ".json" and path.exists())))
    return absolute(str(name)) if is_local else name


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def shown(value: Any) -> str:
    """As it would be typed after `--set`."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


def _share_or_steps(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("needs a share below 1, or a whole number of steps")
    return value


def as_list(value: Any) -> Any:
    """Let one item stand for a list of one."""
    return value if isinstance(value, list | tuple) else [value]


def with_type(default: str, value: Any) -> Any:
    """For a section with variants. Its type alone may stand for it."""
    if isinstance(value, str):
        value = {"type": value}
    if isinstance(value, dict):
        return value | {"type": str(value.get("type", default)).strip().lower().replace("-", "_")}
    return value


def unknown(kind: Kind, name: Any, built_in: Sequence[str]) -> str:
    return f'"{name}" is not a {kind}. {suggest(str(name), [*built_in, *registered(kind)])} {REMEDY}'


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
ShareOrSteps = Annotated[NonNegative, AfterValidator(_share_or_steps)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_boolean)]
AbsolutePath = Annotated[str, AfterValidator(absolute), BeforeValidator(lambda v: str(v) if isinstance(v, Path) else v)]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_regular_expression)]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]


def choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn a short way of writing the section into the full one."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        value = cls.expand(value)
        if not isinstance(value, dict):
            return value
        checked = {}
        for key, item in value.items():
            if key not in cls.model_fields:
                hint = suggest(str(key), cls.model_fields)
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", {"key": str(key), "hint": hint})
            spellings = {str(choice): choice for choice in choices(cls.model_fields[key].annotation)}
            checked[key] = spellings.get(item.strip().lower(), item) if isinstance(item, str) else item
        return checked
