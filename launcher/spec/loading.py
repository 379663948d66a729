"""From a file and `--set` overrides to a validated spec."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from launcher.errors import InputError
from launcher.files import matching_paths
from launcher.spec.job import JobSpec
from launcher.spec.section import json_or_text
from launcher.spec.settings import read_settings

SpecLike = JobSpec | Mapping[str, Any] | str | Path
SOURCE_LISTS = (["data", "train"], ["data", "eval"], ["data", "test"])


def load_spec(spec: SpecLike, overrides: Sequence[str] = ()) -> JobSpec:
    """Validate a spec given as a file, a mapping or a model, after applying `a.b=JSON_OR_TEXT` overrides."""
    if isinstance(spec, JobSpec):
        fields = as_written(spec)
    elif isinstance(spec, Mapping):
        fields = dict(spec)
    else:
        fields = read_settings(Path(spec), for_spec=True)
    fields = overridden(fields, overrides)
    try:
        return JobSpec.model_validate(fields)
    except ValidationError as error:
        origin = str(spec) if isinstance(spec, str | Path) else "The spec"
        raise InputError(f"{origin} is not valid:\n{explain(error, fields)}") from None


def overridden(fields: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A copy, which is not validated."""
    fields = deepcopy(fields)
    for override in overrides:
        _apply(fields, override)
    return fields


def as_written(spec: JobSpec) -> dict[str, Any]:
    """The spec as JSON, without the fields that it leaves open: `method.init_from` and `zero.config` may fill them."""
    fields = spec.model_dump(mode="json", exclude_unset=True)
    for name in {"method", "objective"} & {"method", *fields}:  # a variant needs its type, even if that is the default
        fields[name] = (section := getattr(spec, name)).model_dump(mode="json", exclude_unset=True) | {
            "type": section.type
        }
    return fields


def input_paths(spec: JobSpec) -> dict[str, str]:
    """The files that a spec names, by field."""
    paths = {
        "model.chat_template": spec.model.template_file,
        "method.init_from": spec.method.init_from,
        "launch.hostfile": spec.launch.hostfile,
        "zero.config": spec.zero.config,
        "prune.masks": spec.prune.masks if spec.prune else None,
        **{field: source.path for field, source in spec.data.sources.items()},
    }
    return {field: path for field, path in paths.items() if path}


def check_files(spec: JobSpec) -> None:
    for field, path in input_paths(spec).items():
        if not Path(path).exists() and not (field.startswith("data.") and matching_paths(path)):
            raise InputError(f"{field}: {path} does not exist. Relative paths start at the working directory.")


def _apply(fields: dict[str, Any], override: str) -> None:
    name, equals, text = override.partition("=")
    keys = name.strip().replace("[", ".").replace("]", "").split(".")
    if not equals or not all(keys):
        raise InputError(f"--set {override}: write it as field=value, such as optimizer.lr=1e-4.")
    value = json_or_text(text)
    holder: Any = fields
    for depth, key in enumerate(keys):
        place: Any = key
        if isinstance(holder, list):
            if not key.isdecimal() or int(key) >= len(holder):
                parent = ".".join(keys[:depth])
                raise InputError(f"--set {name}: {parent} is a list of {len(holder)}. Name an item, as in {parent}.0.")
            place = int(key)
        elif not isinstance(holder, dict):
            raise InputError(f"--set {name}: {'.'.join(keys[:depth])} is a single value and has no fields.")
        if depth == len(keys) - 1:
            holder[place] = value
        else:
            inner = holder[place] if isinstance(holder, list) else holder.get(key)
            holder[place] = holder = _spelt_out(keys[: depth + 1], inner)


def _spelt_out(keys: list[str], value: Any) -> Any:
    """Undo the short forms that the spec allows, so that an override can reach inside them."""
    if keys in (*SOURCE_LISTS, ["trackers"]) and not isinstance(value, list):
        return [value] if value else []
    if isinstance(value, str) and keys[:-1] in SOURCE_LISTS:
        return {"path": value}
    if isinstance(value, str) and (keys in (["method"], ["objective"]) or keys[:-1] == ["trackers"]):
        return {"type": value}
    return {} if value is None else value


def explain(error: ValidationError, fields: dict[str, Any]) -> str:
    problems: dict[str, list[ErrorDetails]] = {}
    for details in error.errors():
        problems.setdefault(_field_name(details, fields), []).append(details)
    lines = []
    for name, alternatives in problems.items():
        messages = dict.fromkeys(_message(details) for details in alternatives)
        found = alternatives[0]["input"]
        shown = "" if isinstance(found, dict | list) else f" (found {json.dumps(found, default=str)[:80]})"
        lines.append(f"  {name + ': ' if name else ''}{', or '.join(messages)}{shown}")
    return "\n".join(lines)


def _message(details: ErrorDetails) -> str:
    match details["type"]:
        case "missing":
            return "is required"
        case "union_tag_invalid":
            return f'"{details["ctx"]["tag"]}" is not one of {details["ctx"]["expected_tags"]}'
        case "model_type" | "model_attributes_type":
            return "should be a section with keys and values"
    return details["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _field_name(details: ErrorDetails, fields: Any) -> str:
    """The dotted path as the user wrote it: pydantic's also names the members of unions."""
    keys = []
    for key in details["loc"]:
        if isinstance(fields, dict | list) and key in (fields if isinstance(fields, dict) else range(len(fields))):
            fields = fields[key]  # type: ignore[index]
            keys.append(str(key))
    match details["type"]:
        case "missing":
            keys.append(str(details["loc"][-1]))
        case "unknown_key":
            keys.append(details["ctx"]["key"])
        case "union_tag_invalid":
            keys.append("type")
    return ".".join(keys)
