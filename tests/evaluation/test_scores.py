"""Generated answers equal those of stock transformers, and their scores those of the reference packages."""

import json
import math
from pathlib import Path
from statistics import fmean

import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from launcher import InputError, Stopped, load
from launcher.evaluation.metrics import Answer, Judge
from launcher.ops import key_values
from launcher.spec import load_spec
from launcher.spec.evaluate import EvaluateSpec
from tests.support import oracle, templates, tiny
from tests.support.faults import after_step
from tests.support.stock import report

METRICS = ["exact_match", "rouge1", "rougeL", "bleu"]
SENTENCES = st.lists(st.sampled_from(["The", "cats", "cat", "running,", "runs", "a", "42."]), max_size=7).map(" ".join)


def judged(pairs, **settings):
    answers = [Answer(*pair) for pair in pairs]
    judge = Judge(EvaluateSpec(**{"metrics": METRICS} | settings), [answer.references[0] for answer in answers])
    return judge.over(answers, [judge.each(answer) for answer in answers])


def by_reference_packages(pairs):
    rouge = [RougeScorer(["rouge1", "rougeL"], use_stemmer=True).score_multi(refs, text) for text, refs in pairs]
    streams = [[refs[n] if n < len(refs) else None for _, refs in pairs] for n in range(max(len(r) for _, r in pairs))]
    bleu = sacrebleu.corpus_bleu([text for text, _ in pairs], streams).score
    return {"bleu": bleu} | {kind: fmean(one[kind].fmeasure for one in rouge) for kind in ("rouge1", "rougeL")}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stock_answers(model, tokenizer, prompts, most):
    found = []
    for ids in (tokenizer(prompt, return_tensors="pt").input_ids for prompt in prompts):
        answer = model.generate(input_ids=ids, max_new_tokens=most, do_sample=False)[0, ids.shape[1] :]
        found.append(tokenizer.decode(answer[answer != 1]))
    return found


@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES.filter(bool), min_size=1, max_size=3)), min_size=1, max_size=5))
def test_rouge_and_bleu_equal_the_reference_packages(pairs):
    assert judged(pairs, metrics=METRICS[1:]) == pytest.approx(by_reference_packages(pairs))


@pytest.mark.parametrize(
    ("metric", "prediction", "reference", "score"),
    [
        ("exact_match", " The  CAT!\n", "the cat", 1),
        ("exact_match", "cat", "the cat", 0),
        ("final_answer", "so 3\n#### $1,000.0.\n#### 5", "x\n#### 1000", 1),
        ("final_answer", "#### 18", "#### -18", 0),
        ("final_answer", "18", "#### 18", 0),
        ("final_answer", "#### 18", "18", 1),
        ("rougeL", "细胞理论", "细胞理论", 1),
        ("rouge1", "кот спит", "кот бежит", 0.5),
        ("bleu", "细胞理论是科学", "细胞理论是科学", 100),
    ],
)
def test_single_answers(metric, prediction, reference, score):
    assert judged([(prediction, [reference])], metrics=metric)[metric] == pytest.approx(score)


def test_rouge_can_use_a_models_tokens(model_folder):
    scores = judged([(" cat.get", [" cat dog"])], metrics="rouge1", rouge_tokenizer=model_folder("llama"))
    assert scores["rouge1"] == pytest.approx(0.4)


@pytest.mark.parametrize("name", [*tiny.PACKED, "bloom", "mamba"])
def test_a_group_of_answers_equals_stock_generation_one_at_a_time(jobs, model_folder, monkeypatch, name):
    monkeypatch.setattr(key_values, "ROOM", 5)
    run, prompts = jobs.run(jobs.spec(name)), [row["prompt"] for row in tiny.make_rows(6)] + ["a", "a cat and " * 10]
    tuned, stock = load(run), oracle.peft_model(model_folder(name), run / "adapter")
    expected = stock_answers(stock, tuned.tokenizer, prompts, 14)
    assert tuned.generate_many(prompts, 14) == tuned.generate_many(prompts, 14) == expected
    assert tuned.generate(prompts[0], 14) == expected[0], "the model is as callable as before"


def test_an_answer_ends_at_the_end_of_the_context(jobs):
    tuned, prompts = load(jobs.run(jobs.spec("gpt2"))), ["a" + " cat" * count for count in (1, 2, 505, 508)]
    assert tuned.generate_many(prompts, 12) == [tuned.generate(prompt, 12) for prompt in prompts]
    with pytest.raises(InputError, match="context is 512"):
        tuned.generate_many([*prompts, " cat" * 600])


@pytest.mark.parametrize(
    ("name", "rows", "ranks", "stage"),
    [
        ("llama", 7, 1, 0),
        ("llama", 7, 2, 2),
        ("llama", 7, 3, 3),
        ("llama", 2, 3, 3),
        ("bloom", 3, 2, 3),
        ("bloom", 3, 2, 0),
    ],
)
def test_scores_and_predictions_are_the_same_on_any_layout(jobs, model_folder, name, rows, ranks, stage):
    train = [{"prompt": "the cat:", "completion": " sat"}, {"prompt": "a dog ran:", "completion": " far and" * 9}]
    held_out = [
        row | {"references": [" sat", " we go"][: n % 3], "task": f"t{n % 2}", "category": "c"}
        for n, row in enumerate([*train, *tiny.make_rows(rows - 2, seed=1)])
    ]
    settings = {
        "optimizer": {"lr": 2e-2},
        "train": {"max_steps": 12},
        "evaluate": {"metrics": METRICS, "max_new_tokens": 20},
    }
    run = jobs.run(
        jobs.spec(name, train, stage, data={"eval": {"path": jobs.data(held_out), "name": "x"}}, **settings), ranks
    )

    stock, examples = (
        oracle.peft_model(model_folder(name), run / "adapter"),
        oracle.encode(model_folder(name), held_out),
    )
    answers = stock_answers(stock, tiny.make_tokenizer(), [row["prompt"] for row in held_out], 20)
    assert len(set(map(len, answers))) > 1
    predictions, scores = lines(run / "predictions" / "step-12.jsonl"), report(run)["eval"]["x"]
    assert [(line["line"], line["prediction"]) for line in predictions] == list(enumerate(answers, 1))
    pairs = [(text, [row["completion"], *row["references"]]) for text, row in zip(answers, held_out, strict=True)]
    labels = torch.tensor([id_ for ids, start in examples for id_ in ids[start:]])
    expected = by_reference_packages(pairs) | {f"{k}_for_t0": v for k, v in by_reference_packages(pairs[::2]).items()}
    expected["token_accuracy"] = (oracle.answer_logits(stock, examples).argmax(-1) == labels).double().mean().item()
    expected["perplexity"] = math.exp(oracle.mean_loss(stock, examples).item())
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert scores["rougeL_for_c"] == scores["rougeL"]


def test_eval_alone_is_the_same_on_two_ranks_and_on_an_export(jobs, zerolora, tmp_path):
    data = {"eval_fraction": 0.3, "test": (test := jobs.data(tiny.make_rows(3, seed=1)))}
    spec = jobs.spec(data=data, evaluate={"best": "ROUGE-L", "max_new_tokens": 6})
    run = jobs.run(spec)
    found = json.loads(zerolora("eval", run, "--json", "--nproc", 2, "--predictions", tmp_path / "p.jsonl").stdout)
    assert found["held_out"] == pytest.approx(report(run)["eval"]["held_out"], rel=1e-5)
    assert lines(tmp_path / "p.jsonl") == lines(run / "predictions" / "step-2.jsonl")
    [tested] = report(run)["test"].values()
    assert [*json.loads(zerolora("eval", run, "--test").stdout).values()] == [pytest.approx(tested, rel=1e-5)]
    [alone] = json.loads(
        zerolora("eval", (run / "adapter").rename(tmp_path / "a"), f"--set=data.eval={test}").stdout
    ).values()
    assert alone["loss"] == pytest.approx(tested["loss"], abs=0.05)
    tiny.write_rows(Path(spec["data"]["train"]), tiny.make_rows(12))
    assert "other rows would be held out" in zerolora("eval", run).stderr


def test_reasoning_and_the_templates_own_words_are_not_scored(jobs, tmp_path):
    (tmp_path / "t.jinja").write_text(templates.QWEN3)
    rows = [{"instruction": "a", "output": "sat"}, {"instruction": "b", "output": "<think>we go</think>far"}]
    settings = {"optimizer": {"lr": 1e-2}, "train": {"max_steps": 80}, "evaluate": {"metrics": "exact_match"}}
    data = {"eval": {"path": jobs.data(rows), "name": "x"}}
    run = jobs.run(jobs.spec(rows=rows, model={"chat_template": str(tmp_path / "t.jinja")}, data=data, **settings))
    assert [line["prediction"] for line in lines(run / "predictions" / "step-80.jsonl")] == ["sat", "far"]
    assert report(run)["eval"]["x"]["exact_match"] == 1


def test_the_test_rows_cannot_pick_the_best_step_under_another_name(jobs):
    rows = jobs.data(tiny.make_rows(3, seed=1))
    with pytest.raises(InputError, match=r"would be chosen on the rows of .* in data\.test"):
        jobs.run(jobs.spec(data={"eval": rows, "test": rows}, evaluate={"best": "loss"}))


def test_a_truncated_conversation_is_still_asked_its_last_question(jobs):
    rows = [{"instruction": "last?", "output": "far", "history": [["first?", " cat" * 200]]}]
    data = {"eval": jobs.data(rows), "max_length": 150, "overflow": "truncate"}
    run = jobs.run(jobs.spec(data=data, evaluate={"metrics": "exact_match", "max_new_tokens": 2}))
    [line] = lines(run / "predictions" / "step-3.jsonl")
    assert line["prompt"].endswith("last?\n\n### Response:\n")
    assert line["references"] == ["far"]


@pytest.mark.parametrize("metric", ["loss", "token_accuracy"])
def test_patience_ends_the_run_and_the_best_step_is_the_result(jobs, model_folder, metric):
    held_out, test = tiny.make_rows(6, seed=1), tiny.make_rows(3, seed=2)
    spec = jobs.spec(
        data={"eval": {"path": jobs.data(held_out), "name": "x"}, "test": {"path": jobs.data(test), "name": "y"}},
        optimizer={"lr": 2e-2},
        train={"max_steps": 200},
        evaluate={"every_steps": 2, "patience": 3, "best": f"eval/x/{metric}"},
        checkpoint={"keep": 1},
    )
    run = jobs.run(spec)
    curve = {line["step"]: line[f"eval/x/{metric}"] for line in oracle.metrics(run)[1::2]}
    best = (min if metric == "loss" else max)(curve, key=curve.get)
    assert (report(run)["result_step"], report(run)["steps"]) == (best, best + 6)
    stock = oracle.peft_model(model_folder("llama"), run / "adapter")
    for rows, scores in ((held_out, report(run)["eval"]["x"]), (test, report(run)["test"]["y"])):
        assert scores["loss"] == pytest.approx(
            oracle.mean_loss(stock, oracle.encode(model_folder("llama"), rows)).item(), abs=1e-4
        )
    assert not any("/y/" in key for line in oracle.metrics(run) for key in line)

    before = report(run)
    assert report(jobs.run(spec)) == before, "a run that ended early is finished"
    (run / "run_report.json").unlink()
    assert report(jobs.run(spec))["steps"] == before["steps"]

    other = jobs.elsewhere(spec)
    with after_step(best + 3, lambda: (Path(other["output_dir"]) / "STOP").touch()), pytest.raises(Stopped):
        jobs.run(other)
    assert report(jobs.run(other))["steps"] == before["steps"]
    oracle.assert_same_result(run, other["output_dir"])


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"data": {"train": "a", "eval": "b", "test": "c"}, "evaluate": {"best": "c/loss"}}, "never picks"),
        ({"evaluate": {"metrics": ["rogueL"]}}, 'Did you mean "rouge'),
        ({"evaluate": {"patience": 2}}, "needs every_steps"),
        ({"evaluate": {"answer_pattern": "("}}, "not a regular expression"),
    ],
)
def test_bad_settings(sections, cause):
    with pytest.raises(InputError, match=cause):
        load_spec({"model": {"name": "a/b"}, "data": {"train": "a", "eval": "b"}, "output_dir": "c"} | sections)
