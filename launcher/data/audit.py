"""What `preview` says about the whole data."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np

from launcher.data.sets import ExampleSet, overlap
from launcher.data.steps import Steps

SAMPLED_EXAMPLES = 4096
SHOWN_DROPPED = 5


def audit(train: ExampleSet, steps: Steps, held_out: Mapping[str, ExampleSet]) -> Iterator[str]:
    facts = steps.facts(SAMPLED_EXAMPLES)
    yield from _described("Training", train)
    sampled = f", going by the first {SAMPLED_EXAMPLES:,} examples" * (facts.examples > SAMPLED_EXAMPLES)
    yield f"  Common prefixes save {facts.shared:.0%} of the tokens{sampled}."
    if facts.examples != len(train):
        yield f"  With the sources' weights, an epoch has {facts.examples:,} examples."
    listed = {part.cached for part in train.parts}
    yield from _sources(train)
    for name, examples in held_out.items():
        yield from _described(name, examples)
        same, asked = (overlap(examples, train, key) for key in ("whole_key", "prompt_key"))
        yield f"  Overlap with training: {same:,} identical rows, and {asked - same:,} more with the same prompt."
        if not listed.issuperset(part.cached for part in examples.parts):
            yield from _sources(examples)


def _described(title: str, examples: ExampleSet) -> Iterator[str]:
    tokens, keys = examples.column("tokens"), examples.keys("whole_key")
    total, (median, high) = int(tokens.sum()), np.percentile(tokens, [50, 95], method="nearest")
    supervised = examples.column("targets").sum() / total
    yield f"{title}: {len(examples):,} examples, {total:,} tokens, {supervised:.0%} supervised."
    yield f"  Lengths: shortest {tokens.min():,}, median {median:,}, 95% up to {high:,}, longest {tokens.max():,}."
    yield f"  Duplicates: {len(keys) - len(np.unique(keys)):,} rows repeat an earlier one."
    if further := len(examples) - len(keys):
        yield f"  The template rewrites earlier turns, so {further:,} examples are further turns of a conversation."


def _sources(examples: ExampleSet) -> Iterator[str]:
    for part in examples.parts:
        cached, summary = part.cached, part.cached.summary
        fates = Counter({"truncated": int(cached.index["was_cut"].sum())})
        fates.update({"dropped as too long": summary["too_long"], "dropped as invalid": summary["invalid"]})
        counts = ", ".join(f"{count:,} {fate}" for fate, count in fates.items() if count) or "none dropped"
        yield f"  {cached.source.location}: {len(part):,} examples in the format {summary['format']}, {counts}."
        if summary["unused_columns"]:
            yield f"    Columns that are not used: {', '.join(summary['unused_columns'])}."
        yield from (f"    {error}" for error in islice(cached.rejected(), SHOWN_DROPPED))
