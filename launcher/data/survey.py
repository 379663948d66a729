"""What the training data says about the objective, before anything is tokenised."""

from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice

from launcher.data.example import ModelKind
from launcher.data.formats import choose_format, format_named, is_usable
from launcher.data.formats.classification import label_of
from launcher.data.labels import MOST_CLASSES, distinct, with_labels, without_gaps
from launcher.data.readers import Reader
from launcher.data.rows import Row, RowError
from launcher.data.tokenising import MOST_ERRORS
from launcher.errors import InputError
from launcher.files import cache_folder, json_digest, read_json, write_json_once
from launcher.spec import JobSpec
from launcher.spec.data import Source
from launcher.spec.objectives import AnyObjective, ClassificationSpec, DpoSpec, SftSpec

_DEFAULTS: dict[str, type[AnyObjective]] = {"sft": SftSpec, "dpo": DpoSpec, "classification": ClassificationSpec}


def resolved_objective(
    spec: JobSpec, kind: ModelKind, known_labels: list[str], start: AnyObjective | None
) -> AnyObjective:
    """`known_labels` are those of the model's own head, and `start` is the objective of `method.init_from`."""
    objective = spec.objective
    if "objective" not in spec.model_fields_set:
        objective = _DEFAULTS[_implied(spec.data.train[0])].model_validate({})
    if not isinstance(objective, ClassificationSpec):
        if kind == "encoder":
            raise InputError(
                f"model.name: {spec.model.name} is an encoder, which cannot write answers. Set objective.type to "
                '"classification", and give the rows a "text" and a "label" by the source\'s "columns" or "template".'
            )
        return objective
    if isinstance(start, ClassificationSpec):
        known_labels = start.names
        objective = start.model_copy(update=objective.model_dump(exclude_unset=True))
    scorer = objective.scorer
    if scorer == "auto":
        scorer = "head" if kind == "encoder" or (kind == "decoder" and not objective.verbalizers) else "likelihood"
    if (kind, scorer == "head") in (("encoder", False), ("encoder_decoder", True)):
        takes = '"head"' if kind == "encoder" else '"likelihood" or "generation"'
        raise InputError(f'objective.scorer is "{scorer}", but an {kind.replace("_", "-")} takes {takes}.')
    found: Counter[str] = Counter()
    for source in spec.data.train if not isinstance(objective.labels, dict) else ():
        found.update(_label_counts(source))
    labels = without_gaps(distinct(found))
    if not labels and not isinstance(objective.labels, dict):
        raise InputError('data.train has no row with a "label". Name that column so, with the source\'s "columns".')
    return with_labels(objective.model_copy(update={"scorer": scorer}), labels, known_labels)


def _reader(source: Source) -> Reader:
    return Reader(source, partial(is_usable, source))


def _implied(source: Source) -> str:
    """Whatever is wrong with the data is reported when it is read in full."""
    if source.format != "auto":
        return format_named(source.format).objective
    with suppress(InputError, StopIteration):
        first = next(row for row in islice(_reader(source).rows(), MOST_ERRORS) if isinstance(row, Row))
        return choose_format(source, first, None).objective
    return "sft"


def _label_counts(source: Source) -> dict[str, int]:
    reader = _reader(source)
    file = (
        cache_folder("labels")
        / f"{json_digest([reader.digest, source.model_dump(mode='json', exclude={'path'})])}.json"
    )
    if not file.exists():
        counts: Counter[str] = Counter()
        for row in (row for row in reader.rows() if isinstance(row, Row)):
            with suppress(RowError):
                counts[label_of(source, row)] += 1
            if len(counts) > MOST_CLASSES:
                raise InputError(
                    f"{source.location} has over {MOST_CLASSES:,} different labels. Check its label column."
                )
        write_json_once(file, {label: count for label, count in counts.items() if label.strip()})
    return dict(read_json(file))
