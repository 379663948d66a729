"""DPO gives the loss and the gradient of TRL."""

import json
import shutil

import datasets
import peft
import pytest
import torch
import transformers
import trl

from launcher import InputError, load
from launcher.data.cache import cached_source
from launcher.data.limits import Limits
from launcher.files import cache_folder
from launcher.spec.data import Source
from launcher.spec.objectives import DpoSpec
from tests.support import oracle, stock, tiny
from tests.support.sources import marked, prompter_for

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    for row, other in zip(tiny.make_rows(6), tiny.make_rows(6, seed=1), strict=True)
]


@pytest.mark.parametrize(("method", "ranks", "stage"), [("lora", 1, 0), ("lora", 2, 3), ("full", 2, 2)])
def test_each_step_equals_that_of_trl(jobs, model_folder, tmp_path, method, ranks, stage):
    base, model = model_folder("llama"), oracle.stock_model(model_folder("llama"))
    settings = {"type": "full"}
    if method == "lora":  # the reference is where the job starts, adapter included
        settings = {"init_from": oracle.random_adapter(base, tmp_path / "start")}
        model = oracle.peft_model(base, settings["init_from"], trainable=True)
    spec = jobs.spec(rows=PAIRS, stage=stage, method=settings, objective={"type": "dpo", "beta": 0.3})
    spec = jobs.changed(spec, train={"batch_size": 6, "max_steps": 2, "micro_batch_tokens": 60})
    jobs.run(spec, ranks)
    shutil.rmtree(cache_folder("start"))
    run = jobs.run(jobs.changed(spec, train={"max_steps": 4}))

    config = trl.DPOConfig(
        tmp_path / "trl", beta=0.3, learning_rate=1e-3, lr_scheduler_type="constant", max_steps=4, logging_steps=1,
        per_device_train_batch_size=6, use_cpu=True, bf16=False, report_to="none", save_strategy="no",
        gradient_checkpointing=False,
    )  # fmt: skip
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(base), datasets.Dataset.from_list(PAIRS)
    reference = None if isinstance(model, peft.PeftModel) else oracle.stock_model(base)
    trainer = trl.DPOTrainer(model, reference, args=config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    oracle.assert_curve(run, [(line["loss"], line["grad_norm"]) for line in trainer.state.log_history[:4]], 1e-3)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_scores_are_against_the_starting_model_also_in_eval(jobs, zerolora, model_folder, name):
    run = jobs.run(jobs.spec(name, PAIRS, data={"eval": {"path": jobs.data(PAIRS[:3]), "name": "x"}}))
    tuned, start = load(run), stock.model_of(model_folder(name))

    def reward(row, answer):
        [example] = stock.encoded(model_folder(name), [{"prompt": row["prompt"], "completion": row[answer]}])
        return 0.1 * (
            tuned.log_prob(row["prompt"], row[answer]) + stock.mean_loss(start, [example]).item() * len(example[1])
        )

    margins = torch.tensor([reward(row, "chosen") - reward(row, "rejected") for row in PAIRS[:3]])
    expected = {
        "loss": -margins.sigmoid().log().mean(),
        "margin": margins.mean(),
        "accuracy": (margins > 0).float().mean(),
    }
    shutil.rmtree(cache_folder("start"))
    for scores in (stock.report(run)["eval"], json.loads(zerolora("eval", run, "--json").stdout)):
        assert scores["x"] == pytest.approx({key: value.item() for key, value in expected.items()}, abs=1e-4)


def test_the_reference_travels_with_an_export_and_cannot_change(jobs, zerolora, tmp_path):
    data = {"eval": {"path": jobs.data(PAIRS[:3]), "name": "x"}}
    run = jobs.run(jobs.spec(rows=PAIRS, method="prompt", data=data, train={"seed": 3}))
    shutil.rmtree(cache_folder("start"))
    alone = zerolora("eval", (run / "adapter").rename(tmp_path / "a"), "--set", f"data.eval={json.dumps(data['eval'])}")
    assert json.loads(alone.stdout)["x"] == pytest.approx(stock.report(run)["eval"]["x"], abs=1e-4)

    first = jobs.spec(train={"max_steps": 1})
    second = jobs.spec(rows=PAIRS, method={"init_from": str(jobs.run(first))}, data=data)
    run = jobs.run(second)
    jobs.run(jobs.changed(first, train={"max_steps": 2}))
    assert "init_from has changed" in zerolora("eval", run).stderr
    with pytest.raises(InputError, match="init_from: its weights"):
        jobs.run(jobs.changed(second, train={"max_steps": 5}))


def pair_of(tmp_path, row, max_length=None):
    prompter, source = prompter_for(template=tiny.CHATML), Source(path=tiny.write_rows(tmp_path / "a.jsonl", [row]))
    example = cached_source(source, prompter, Limits(tiny.VOCABULARY, max_length, "truncate"), DpoSpec())[0]
    return [marked(sequence, prompter) for sequence in example.sequences]


def test_every_way_of_writing_a_pair_gives_the_same_tokens(tmp_path):
    def said(text, role="assistant"):
        return {"role": role, "content": text}

    question = [said("a", "user")]
    for row in (
        {"instruction": "a", "chosen": "b", "rejected": "c"},
        {"prompt": question, "chosen": [said("b")], "rejected": [said("c")]},
        {"prompt": "a", "chosen": [*question, said("b")], "rejected": [*question, said("c")]},
        {"conversations": [{"from": "human", "value": "a"}], "chosen": {"from": "gpt", "value": "b"}, "rejected": "c"},
    ):
        assert pair_of(tmp_path, row) == [
            f"<|start|>user\na<|end|>\n<|start|>assistant\n[{text}<|end|>]" for text in "bc"
        ]


def test_a_truncated_pair_keeps_one_prompt(tmp_path):
    row = {"prompt": "a" + " cat" * 30, "chosen": " dog", "rejected": " mat" * 9}
    assert pair_of(tmp_path, row, 8) == ["<s> cat cat cat[ dog</s>]", "<s> cat cat cat[ mat mat mat mat]"]
