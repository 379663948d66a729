"""Reading the settings files that people type."""

import json
import re
from pathlib import Path
from typing import Any

from launcher.errors import InputError

JSON_RULES = "JSON has no single quotes, comments or trailing commas"
MOST_BYTES = 1 << 20
MOST_VALUES = 100_000  # YAML aliases can multiply a small file without bound
# PyYAML follows YAML 1.1, in which no is false, 0123 is 83, 12:00:00 is 43200 and a day is no text. These stay text,
# and a field that takes a flag, a number or a date converts them.
_TEXT = re.compile(r"yes|no|on|off|[-+]?0\d[\d_]*|[-+]?\d[\d_]*:.*|\d{4}-.*", re.IGNORECASE)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f'the key "{key}" appears twice. Keep one')
        mapping[key] = value
    return mapping


def _parse_yaml(text: str, *, for_spec: bool) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
            is_text = kind is yaml.ScalarNode and _TEXT.fullmatch(value)
            return self.DEFAULT_SCALAR_TAG if is_text else super().resolve(kind, value, implicit)

    def check(node: yaml.Node, seen: int) -> int:
        if seen > MOST_VALUES:
            raise ValueError(f"it holds more than {MOST_VALUES} values")
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            _without_repeats([(str(key.value), None) for key, _ in node.value])
            children = [value for _, value in node.value]
        for child in children:
            seen = check(child, seen + 1)
        return seen

    try:
        if root := yaml.compose(text, yaml.SafeLoader):
            check(root, 0)
        return yaml.load(text, Loader if for_spec else yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from None


def read_typed(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path}: it is larger than {MOST_BYTES} bytes, so it is no settings file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the encoding is not UTF-8. Save the file as UTF-8.") from None


def read_settings(path: Path, *, for_spec: bool = False) -> dict[str, Any]:
    """Only a spec's fields convert what is left as text, so any other YAML file keeps its flags and numbers."""
    text, is_yaml = read_typed(path), path.suffix.lower() in (".yaml", ".yml")
    try:
        settings = (
            _parse_yaml(text, for_spec=for_spec) if is_yaml else json.loads(text, object_pairs_hook=_without_repeats)
        )
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            f"{JSON_RULES}. A .yaml file may have them."
        ) from None
    except RecursionError:
        raise InputError(f"{path}: the values are nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path}: the file must hold one mapping of keys to values.")
    return settings
