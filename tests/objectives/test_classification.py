"""Classification by a head and by verbalizers."""

import json
from collections import Counter

import peft
import pytest
import torch

from launcher import InputError, load
from launcher.data.labels import distinct, with_labels
from launcher.objectives.classification import Classify
from launcher.spec.objectives import ClassificationSpec
from tests.support import oracle, stock, tiny
from tests.support.sources import prompter_for

WORDS = {"maybe": "red sun", "no": "blue", "yes": "far"}


def by_definition(truths, guesses):
    scores = {"accuracy": sum(a == b for a, b in zip(truths, guesses, strict=True)) / len(truths)}
    for name in {*truths, *guesses} - {None}:
        hits = sum(a == b == name for a, b in zip(truths, guesses, strict=True))
        precision, recall = hits / max(1, guesses.count(name)), hits / max(1, truths.count(name))
        scores |= {
            f"recall_for_{name}": recall,
            f"f1_for_{name}": hits and 2 * precision * recall / (precision + recall),
        }
    f1 = [value for key, value in scores.items() if key.startswith("f1_")]
    return scores | {"macro_f1": sum(f1) / len(f1)}


def trained(jobs, name, ranks=1, stage=None, steps=6, **objective):
    held_out = tiny.labelled_rows(11, seed=1)
    data = {"eval": {"path": jobs.data(held_out), "name": "x"}}
    sections = {"optimizer": {"lr": 5e-3}, "train": {"max_steps": steps}}
    sections |= {"objective": {"type": "classification", **objective}} if objective else {}
    return jobs.run(jobs.spec(name, tiny.labelled_rows(12), stage, data=data, **sections), ranks), held_out


@pytest.mark.parametrize(
    ("name", "ranks", "stage"), [("roberta", 1, 0), ("bert", 2, 3), ("llama", 1, 0), ("bloom", 1, 0)]
)
def test_a_head_scores_as_stock_peft_does(jobs, model_folder, name, ranks, stage):
    run, rows = trained(jobs, name, ranks, stage)
    theirs = peft.PeftModel.from_pretrained(stock.model_of(model_folder(name), stock.LABELS), run / "adapter").eval()
    examples, tuned = stock.encoded(model_folder(name), rows), load(run)
    chances = torch.cat([stock.logits_of(theirs, *example) for example in examples]).softmax(1)
    guesses = [stock.LABELS[index] for index in chances.argmax(1)]
    expected = by_definition([row["label"] for row in rows], guesses) | {
        "loss": stock.mean_loss(theirs, examples).item()
    }
    assert {key: stock.report(run)["eval"]["x"][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert tuned.generate_many([row["text"] for row in rows]) == guesses
    assert tuned.classify(rows[0]["text"]) == pytest.approx(
        dict(zip(stock.LABELS, chances[0].tolist(), strict=True)), abs=1e-4
    )
    assert tuned.log_prob(rows[0]["text"], "Yes") == pytest.approx(chances[0, 2].log().item(), abs=1e-4)
    assert tuned.model.config.id2label == dict(enumerate(stock.LABELS))


@pytest.mark.parametrize(("name", "ranks", "stage"), [("llama", 1, 0), ("llama", 2, 3), ("t5", 1, 0), ("bart", 2, 3)])
def test_verbalizers_are_scored_by_their_likelihood(jobs, model_folder, name, ranks, stage):
    run, rows = trained(jobs, name, ranks, stage, verbalizers=WORDS)
    theirs = peft.PeftModel.from_pretrained(stock.model_of(model_folder(name)), run / "adapter").eval()

    def likelihood(row, word):
        pair = {"prompt": f"Text: {row['text']}\nLabel:", "completion": " " * (name == "llama") + word}
        [(prompt, answer)] = stock.encoded(model_folder(name), [pair])
        return stock.logits_of(theirs, prompt, answer).log_softmax(1)[range(len(answer) - 1), answer[:-1]].sum()

    guesses = [max(WORDS, key=lambda label: likelihood(row, WORDS[label])) for row in rows]
    expected = by_definition([row["label"] for row in rows], guesses)
    assert {key: stock.report(run)["eval"]["x"][key] for key in expected} == pytest.approx(expected)
    assert load(run).generate_many([row["text"] for row in rows]) == guesses


def test_generated_verbalizers_count_if_they_are_the_only_one(jobs):
    run, rows = trained(jobs, "llama", steps=60, verbalizers=WORDS, scorer="generation")
    texts = [json.loads(line)["prediction"] for line in (run / "predictions" / "step-60.jsonl").open()]
    held = [[label for label, word in WORDS.items() if word in text] for text in texts]
    expected = by_definition([row["label"] for row in rows], [one[0] if len(one) == 1 else None for one in held])
    assert expected["accuracy"] > 0
    assert {key: stock.report(run)["eval"]["x"][key] for key in expected} == pytest.approx(expected)
    spec = ClassificationSpec(scorer="generation", labels={"a": "good", "b": "very good", "c": "1"})
    found = map(Classify(spec, prompter_for()).class_in, [" Good.", "VERY good", "good, 1", "10", "goodness"])
    assert list(found) == [0, 1, -1, -1, -1]


def test_pairs_have_the_tokenizers_own_form_and_long_texts_keep_their_ends(jobs, zerolora, model_folder):
    rows = [{"Premise": "a cat" + " sat" * 40 * n, "Hypothesis": "we go", "label": n} for n in (0, 1)]
    spec = jobs.spec("bert", rows, data={"max_length": 20, "overflow": "truncate"})
    short, long = map(json.loads, zerolora("preview", jobs.file(spec), "--json").stdout.splitlines())
    tuned = load(jobs.run(spec))
    inputs = tuned.tokenizer("a cat", "we go", return_token_type_ids=True, return_tensors="pt")
    assert short == {"input_ids": inputs.input_ids[0].tolist(), "label": 0, "label_name": "0"}
    assert 17 < len(long["input_ids"]) <= 20
    assert long["input_ids"][-4:] == short["input_ids"][-4:]
    assert [*tuned.classify(rows[0]).values()] == pytest.approx(
        tuned.model(**inputs).logits.softmax(1)[0].tolist(), abs=1e-5
    )
    with pytest.raises(InputError, match="premise and hypothesis"):
        tuned.classify("a cat")
    with pytest.raises(InputError, match="premise and hypothesis"):
        tuned.classify({"text": "a cat"})
    single = zerolora("eval", spec["output_dir"], f"--set=data.eval={jobs.data([{'text': 'a', 'label': 0}])}")
    assert "reads premise and hypothesis" in single.stderr


def test_a_trained_head_keeps_the_order_of_its_classes(jobs, zerolora):
    first, rows = trained(jobs, "roberta")
    objective = {"type": "classification", "labels": ["yes", "no", "maybe"]}
    data = {"eval": {"path": jobs.data(rows), "name": "x"}}
    second = jobs.run(jobs.spec("roberta", method={"init_from": str(first)}, objective=objective, data=data))
    assert stock.report(second)["eval_before"]["x"] == pytest.approx(stock.report(first)["eval"]["x"], abs=1e-5)
    for change in ('labels={"yes": "yes", "no": "no", "maybe": "maybe"}', "scorer=likelihood"):
        assert "cannot change" in zerolora("eval", first, f"--set=objective.{change}").stderr


def test_labels_are_the_same_however_they_are_written(jobs):
    clean = [{"sentence": row["text"], "label": n % 2} for n, row in enumerate(tiny.labelled_rows(8))]
    mixed = [row | {"label": label} for row, label in zip(clean, [0, "1", "0", 1.0, " 0", 1, "0.0", "1"], strict=True)]
    oracle.assert_same_result(*(jobs.run(jobs.spec("roberta", rows)) for rows in (clean, mixed)))
    with pytest.raises(InputError, match='line 1: the label "2" is not one of 0, 1'):
        jobs.run(jobs.spec("roberta", clean, data={"eval": jobs.data([{"sentence": "a", "label": 2}])}))


@pytest.mark.parametrize(
    ("found", "settings", "labels", "words"),
    [
        (["10", "2", "Good", "good", "good"], {}, {"2": "2", "10": "10", "good": "good"}, None),
        (["1", "2"], {"labels": ["a", "b"]}, {"1": "a", "2": "b"}, None),
        (["0", "2"], {"labels": ["a", "b", "c"]}, {"0": "a", "1": "b", "2": "c"}, None),
        (["true", "false"], {"verbalizers": ["No", "Yes"]}, {"false": "false", "true": "true"}, ["No", "Yes"]),
        (
            ["neg", "pos"],
            {"labels": ["pos", "neg"], "verbalizers": ["up", "down"]},
            {"pos": "pos", "neg": "neg"},
            ["up", "down"],
        ),
        (
            ["0", "1"],
            {"labels": {0: "a", 1: "b"}, "verbalizers": {"b": "y", "a": "x"}},
            {"0": "a", "1": "b"},
            ["x", "y"],
        ),
        (["neg", "pos"], {"verbalizers": ["great", "terrible"]}, "Say which is which", None),
        (["1", "2", "3"], {"labels": [*"abcd"]}, "Say which is which", None),
        (["0", "1"], {"labels": {1: "b", 0: "a"}, "verbalizers": ["y", "x"]}, "either order", None),
        (["a"], {}, "only the label", None),
    ],
)
def test_names_and_verbalizers_find_their_labels(found, settings, labels, words):
    def resolve():
        return with_labels(ClassificationSpec(**settings), distinct(Counter(found)), [])

    if isinstance(labels, str):
        with pytest.raises(InputError, match=labels):
            resolve()
    else:
        assert list(resolve().labels.items()) == list(labels.items())
        assert resolve().words == (words or list(labels.values()))
