"""The classes of a classification job: finding them in the data, and naming them."""

import re
from collections import Counter
from decimal import Decimal, InvalidOperation

from launcher.errors import InputError, listing
from launcher.spec.objectives import ClassificationSpec

MOST_CLASSES = 10_000
_CELL_ERROR = re.compile(r"#(n/a|name\?|(value|ref|div/0|num|null)!)")
_NO_NUMBER = re.compile(r"#.*|n/?a|nan|null|none|-?inf(inity)?|[-?]+")


def _number(label: str) -> Decimal | None:
    try:
        return number if (number := Decimal(label)).is_finite() and abs(number.adjusted()) < 30 else None
    except InvalidOperation:
        return None


def label_key(label: str) -> str:
    """`1`, `1.0` and ` 1` are one label, and so are `Good` and `good`."""
    number = _number(label)
    return " ".join(label.lower().split()) if number is None else format(number.normalize(), "f")


def distinct(spellings: Counter[str]) -> list[str]:
    """Each label in its commonest spelling: numbers in their order, and then words in theirs."""
    labels: dict[str, str] = {}
    for spelling, _ in spellings.most_common():
        labels.setdefault(key := label_key(spelling), spelling.strip() if _number(key) is None else key)
    return [labels[key] for key in sorted(labels, key=lambda key: (_number(key) is None, _number(key) or 0, key))]


def without_gaps(labels: list[str]) -> list[str]:
    """Less the marks for a missing value: a spreadsheet's errors, and among numbers also `NaN`, `n/a` and the like."""
    others = [label for label in labels if not _NO_NUMBER.fullmatch(label_key(label))]
    if len(others) > 1 and None not in map(_number, others):
        return others
    return [label for label in labels if not _CELL_ERROR.fullmatch(label_key(label))]


def by_label(field: str, given: list[str] | dict[str, str], found: list[str]) -> dict[str, str]:
    """What a list or a mapping in the spec says of each label. `found` are the data's."""
    if isinstance(given, dict):
        return given
    if {*map(label_key, found)} <= {*map(label_key, given)}:
        return {name: name for name in given}
    if "0" in found and all(label.isdecimal() and int(label) < len(given) for label in found):
        return {str(index): name for index, name in enumerate(given)}
    is_ordered = all(_number(label) is not None or label_key(label) in ("false", "true") for label in found)
    if len(found) == len(given) and is_ordered:
        return dict(zip(found, given, strict=True))
    raise InputError(
        f"objective.{field} lists {len(given)} words, and the data's labels are {listing(found)}. Say which is which, "
        f'as in {{"{found[0]}": "{given[0] if given else "word"}"}}.'
    )


def with_labels(spec: ClassificationSpec, found: list[str], known: list[str]) -> ClassificationSpec:
    """With `labels` and any `verbalizers` as mappings in the order of the classes. `known` are those of the model."""
    labels = by_label("labels", spec.labels, found) if spec.labels else None
    words = None
    if (
        isinstance(spec.verbalizers, list)
        and isinstance(spec.labels, list)
        and len(spec.verbalizers) == len(spec.labels)
    ):
        words = dict(zip(labels or (), spec.verbalizers, strict=True))
    elif spec.verbalizers:
        if isinstance(spec.verbalizers, list) and labels and list(labels) != distinct(Counter(list(labels))):
            raise InputError('objective.verbalizers is a list, and could follow either order. Write it as "labels" is.')
        words = by_label("verbalizers", spec.verbalizers, list(labels or found))
    labels = labels or {label: label for label in words or found}
    places = {label_key(name): place for place, name in enumerate(known)}
    if places.keys() == {*map(label_key, labels.values())}:  # a head that has been trained keeps its order
        labels = dict(sorted(labels.items(), key=lambda item: places[label_key(item[1])]))
    if words:
        keyed = {label_key(label): word for label, word in words.items()}
        words = {label: keyed.get(label_key(label)) or keyed.get(label_key(name), "") for label, name in labels.items()}
        if missing := [label for label, word in words.items() if not word]:
            raise InputError(f"objective.verbalizers has no word for {listing(missing)}. Add one.")
    for field, texts in (("labels", labels), ("labels", labels.values()), ("verbalizers", (words or {}).values())):
        if twice := [key for key, count in Counter(map(label_key, texts)).items() if count > 1]:
            raise InputError(f'objective.{field} has "{twice[0]}" twice. Give each class its own.')
    if len(labels) < 2:
        raise InputError(
            f'data.train has only the label "{next(iter(labels))}". Add rows, or list all in objective.labels.'
        )
    return spec.model_copy(update={"labels": labels, "verbalizers": words})
