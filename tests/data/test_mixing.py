"""The order of an epoch, weights, the held-out share, and the audit."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import InputError
from launcher.data.sets import ExampleSet
from launcher.data.steps import Steps
from launcher.spec.job import TrainSpec
from tests.support import oracle, templates, tiny
from tests.support.sources import marked, prompter_for, read


def numbered(path, count, **source):
    return read(tiny.write_rows(path, [{"prompt": path.stem, "completion": n} for n in range(count)]), **source)


def epoch(examples, number, **train):
    steps = Steps(examples, spec := TrainSpec(**{"batch_size": 4} | train))
    each = -(-steps.facts().examples // spec.batch_size)
    return [[e.origin for e in steps.examples(number * each + index + 1)] for index in range(each)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_epoch_holds_every_example_once_and_keeps_its_short_step(tmp_path, shuffle):
    examples = numbered(tmp_path / "a.jsonl", 10)
    first, second = (epoch(examples, number, shuffle=shuffle) for number in (0, 1))
    assert [len(step) for step in second] == [4, 4, 2]
    assert sorted(origin.row for step in second for origin in step) == list(range(1, 11))
    assert second == epoch(examples, 1, shuffle=shuffle)
    assert (first != second) == (first != epoch(examples, 0, shuffle=shuffle, seed=1)) == shuffle


@pytest.mark.parametrize("shuffle", [False, True])
def test_by_prefix_keeps_a_document_with_its_questions(tmp_path, shuffle):
    rows = [{"input_ids": [*range(100), *[row % 6] * 40, row]} for row in range(24)]
    examples = read(tiny.write_rows(tmp_path / "a.jsonl", rows))
    epochs = [epoch(examples, number, batch_size=8, order="by_prefix", shuffle=shuffle) for number in (0, 1)]
    assert sorted(origin.row for step in epochs[0] for origin in step) == list(range(1, 25))
    assert all(len({origin.row % 6 for origin in step}) == 2 for steps in epochs for step in steps)
    assert (epochs[0] != epochs[1]) == shuffle


def test_weights_repeat_a_source_or_take_turns_through_it(tmp_path):
    parts = [numbered(tmp_path / f"{name}.jsonl", 8, weight=weight) for name, weight in (("a", 2.5), ("b", 0.25))]
    examples = ExampleSet.of([part.parts[0].cached for part in parts])
    epochs = [[origin for step in epoch(examples, number) for origin in step] for number in range(4)]
    assert all(Counter(Path(origin.file).stem for origin in one) == {"a": 20, "b": 2} for one in epochs)
    seen = Counter(origin for one in epochs for origin in one)
    assert Counter(seen.values()) == {10: 8, 1: 8}


def test_the_turns_of_a_conversation_stay_together(tmp_path):
    rows = [{"instruction": "c", "output": n, "history": [["a", "b"]]} for n in range(8)]
    examples = read(tiny.write_rows(tmp_path / "a.jsonl", rows), prompter_for(template=templates.QWEN3))
    steps = [[origin.row for origin in step] for step in epoch(examples, 0, batch_size=2)]
    assert sorted(steps) == [[row, row] for row in range(1, 9)] != steps
    assert [len(part) for part in examples.split(0.25)] in ([12, 4], [14, 2])


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=20, max_size=60), st.floats(0.05, 0.5))
def test_duplicates_never_straddle_the_held_out_share(pairs, fraction):
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"prompt": f"{prompt}:", "completion": answer} for prompt, answer in [*pairs, (99, 0)]]
        sources = [read(tiny.write_rows(Path(folder, f"{n}.jsonl"), rows[n::2])).parts[0].cached for n in (0, 1)]
        train, held = ([marked(e.sequences[0]) for e in part] for part in ExampleSet.of(sources).split(fraction))
    assert train
    assert held
    assert len(train) + len(held) == len(rows)
    assert not {*train} & {*held}


def test_the_held_out_share_has_its_size_and_other_prompts(tmp_path):
    rows = [{"prompt": f"{n // 2}:", "completion": n} for n in range(200)]
    train, held = read(tiny.write_rows(tmp_path / "a.jsonl", rows)).split(0.1)
    assert (len(train), len(held)) == (180, 20)
    assert not {(e.origin.row - 1) // 2 for e in train} & {(e.origin.row - 1) // 2 for e in held}
    assert len(numbered(tmp_path / "b.jsonl", 50).split(0.1)[1]) == 5, "one prompt for all"
    with pytest.raises(InputError, match="too few different rows"):
        read(tiny.write_rows(tmp_path / "c.jsonl", rows[:1] * 9)).split(0.1)


def test_the_audit_and_the_list_of_dropped_rows(jobs, zerolora):
    rows = tiny.make_rows(6)
    train = [*rows, rows[0], {"prompt": "a"}, {"prompt": "a" + " cat" * 99, "completion": "b"}]
    held_out = [rows[1], rows[2] | {"completion": "x"}, {"prompt": "new", "completion": "x"}]
    spec = jobs.spec(
        rows=train, data={"eval": jobs.data(held_out), "on_invalid": "drop", "overflow": "drop", "max_length": 60}
    )
    shown = zerolora("preview", jobs.file(spec)).stdout
    tokens = sum(len(ids) for ids, _ in oracle.encode(spec["model"]["name"], train[:7]))
    assert f"Training: 7 examples, {tokens} tokens" in shown
    assert "Duplicates: 1 rows" in shown
    assert "1 dropped as too long, 1 dropped as invalid" in shown
    assert "1 identical rows, and 1 more with the same prompt" in shown
    dropped = [json.loads(line) for line in (jobs.run(spec) / "dropped_rows.jsonl").read_text().splitlines()]
    assert [(line["line"], line["reason"].split()[1]) for line in dropped] == [(8, "is"), (9, "tokens")]
