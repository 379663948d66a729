"""The update equals that of a plain PyTorch loop, on any layout."""

import json
from pathlib import Path

import pytest
import torch

from launcher import JobError
from tests.support import oracle, tiny

ROWS = tiny.make_rows(9)  # steps of 4, 4 and 1, so that one of two ranks gets nothing


@pytest.fixture(scope="module")
def lora_start(model_folder, tmp_path_factory):
    return oracle.random_adapter(model_folder("llama"), tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def lora_oracle(model_folder, lora_start):
    model = oracle.peft_model(model_folder("llama"), lora_start, trainable=True)
    examples = oracle.encode(model_folder("llama"), ROWS)
    curve = oracle.plain_loop(model, examples, steps=10, batch_size=4, lr=1e-3, weight_decay=0.1)
    assert max(norm for _, norm in curve) > 1, "clipping must take part"
    return curve, oracle.answer_logits(model, examples)


@pytest.mark.parametrize("budget", [1, 40, "auto"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_lora_matches_plain_pytorch(jobs, lora_start, lora_oracle, stage, ranks, budget):
    spec = jobs.spec(
        stage=stage,
        method={"init_from": lora_start},
        optimizer={"weight_decay": 0.1},
        train={"max_steps": 10, "micro_batch_tokens": budget},
    )
    run = jobs.run(spec, ranks)
    oracle.assert_curve(run, lora_oracle[0])
    assert json.loads((run / "ds_config.json").read_text())["zero_optimization"]["stage"] == stage
    trained = oracle.peft_model(spec["model"]["name"], run / "adapter")
    logits = oracle.answer_logits(trained, oracle.encode(spec["model"]["name"], ROWS))
    torch.testing.assert_close(logits, lora_oracle[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("base", "stage", "ranks", "offload"),
    [
        *[("llama_tied", stage, ranks, "none") for stage in range(4) for ranks in (1, 2)],
        ("llama", 2, 2, "optimizer"),
        ("llama", 3, 2, "all"),
        ("gpt2", 3, 2, "none"),
        ("mixtral", 2, 2, "none"),
        ("mixtral", 3, 2, "none"),
        ("remote", 3, 2, "none"),
    ],
)
def test_full_tuning_matches_plain_pytorch(jobs, base, stage, ranks, offload):
    spec = jobs.spec(
        base,
        stage=stage,
        method={"type": "full"},
        optimizer={"weight_decay": 0.1},
        train={"max_steps": 10, "micro_batch_tokens": 40},
    )
    if offload != "none":
        spec["zero"] = {"stage": stage, "offload": offload}
    run = jobs.run(spec, ranks)
    model, examples = oracle.stock_model(spec["model"]["name"]), oracle.encode(spec["model"]["name"], ROWS)
    oracle.assert_curve(run, oracle.plain_loop(model, examples, steps=10, batch_size=4, lr=1e-3, weight_decay=0.1))
    found = oracle.answer_logits(oracle.stock_model(run / "model"), examples)
    torch.testing.assert_close(found, oracle.answer_logits(model, examples), rtol=0, atol=2e-3)


@pytest.mark.parametrize(("ranks", "budget"), [(1, 1000), (1, 100), (2, 1000)])
def test_answers_of_2_and_200_tokens_are_weighed_by_token(jobs, model_folder, lora_start, ranks, budget):
    rows = [{"prompt": "a:", "completion": " cat"}, {"prompt": "the:", "completion": " dog" * 199}]
    examples = oracle.encode(model_folder("llama"), rows)
    assert [len(ids) - start for ids, start in examples] == [2, 200]
    spec = jobs.spec(rows=rows, method={"init_from": lora_start}, train={"max_steps": 2, "micro_batch_tokens": budget})
    model = oracle.peft_model(model_folder("llama"), lora_start, trainable=True)
    oracle.assert_curve(jobs.run(spec, ranks), oracle.plain_loop(model, examples, steps=2, batch_size=4, lr=1e-3))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_without_clipping_the_norm_is_still_logged(jobs, model_folder, lora_start, stage):
    spec = jobs.spec(stage=stage, method={"init_from": lora_start}, train={"max_grad_norm": None})
    model = oracle.peft_model(model_folder("llama"), lora_start, trainable=True)
    examples = oracle.encode(model_folder("llama"), ROWS)
    oracle.assert_curve(
        jobs.run(spec, 2), oracle.plain_loop(model, examples, steps=3, batch_size=4, lr=1e-3, max_norm=1e9)
    )


@pytest.mark.parametrize(("base", "stage"), [("llama", 0), ("llama", 3), ("opt", 0), ("bloom", 3)])
@pytest.mark.parametrize("layers", [1, "all"])
def test_recomputing_changes_nothing(jobs, base, stage, layers):
    spec = jobs.spec(base, stage=stage, method={"dropout": 0.1 * (base != "llama")})
    recomputed = jobs.elsewhere(spec, train={"recompute_layers": layers})
    oracle.assert_same_result(jobs.run(spec, 2), jobs.run(recomputed, 2), 1e-6)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (2, 2), (3, 2)])
def test_half_precision_follows_fp32_and_keeps_fp32_adapters(jobs, lora_start, lora_oracle, precision, stage, ranks):
    spec = jobs.spec(
        stage=stage,
        method={"init_from": lora_start},
        optimizer={"weight_decay": 0.1},
        train={"max_steps": 10, "precision": precision},
    )
    run = jobs.run(spec, ranks)
    oracle.assert_curve(run, lora_oracle[0], tolerance=0.1 if precision == "bf16" else 0.01)
    assert all(not torch.equal(t, t.half().float()) for t in oracle.result_tensors(run).values())


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("method", [{"type": "full"}, {"modules_to_save": ["wte", "ln_1"]}])
def test_fully_trained_weights_work_in_bf16(jobs, stage, method):
    spec = jobs.spec("gpt2", stage=stage, method=method)
    expected = [(m["train/loss"], m["train/grad_norm"]) for m in oracle.metrics(jobs.run(spec))]
    oracle.assert_curve(jobs.run(jobs.elsewhere(spec, train={"precision": "bf16"}), 2), expected, tolerance=0.1)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all(jobs, stage):
    rows = tiny.make_rows(12)
    spec = jobs.spec(rows=rows, stage=stage, train={"precision": "fp16", "packing": "padded"})
    run = jobs.run(spec, 2, fault="overflow_in_step_2")
    assert [line["train/skipped"] for line in oracle.metrics(run)] == [False, True, False]
    assert json.loads((run / "run_report.json").read_text())["skipped_steps"] == 1
    without = jobs.run(jobs.elsewhere(spec, data={"train": jobs.data(rows[:4] + rows[8:])}), 2)
    assert oracle.metrics(run)[2]["train/grad_norm"] == pytest.approx(
        oracle.metrics(without)[1]["train/grad_norm"], 1e-3
    )
    oracle.assert_same_result(run, without, 2e-4)


@pytest.mark.parametrize("steps", [3, 30])
def test_endless_overflow_fails_with_the_cause_and_exports_nothing(jobs, tmp_path, steps):
    base = tiny.save_model(tmp_path / "huge", "llama")
    model = tiny.make_model("llama")
    model.lm_head.weight.data *= 1e5
    model.save_pretrained(base)
    spec = jobs.spec(base, train={"precision": "fp16", "max_steps": steps})
    with pytest.raises(JobError, match=r"not finite.*train\.precision") as failure:
        jobs.run(spec)
    assert failure.value.exit_code == 1
    assert not Path(spec["output_dir"], "adapter").exists()


def test_base_dropout_is_off_unless_asked_for(jobs, model_folder):
    expected = oracle.mean_loss(oracle.stock_model(model_folder("gpt2")), oracle.encode(model_folder("gpt2"), ROWS[:4]))
    spec = jobs.spec("gpt2", train={"max_steps": 1})
    assert oracle.metrics(jobs.run(spec))[0]["train/loss"] == pytest.approx(expected.item(), abs=1e-5)
    dropped = jobs.run(jobs.elsewhere(spec, model={"dropout": True}))
    assert 1e-3 < abs(oracle.metrics(dropped)[0]["train/loss"] - expected.item()) < 0.5


def test_under_zero_3_each_of_two_ranks_holds_half_of_the_weights(jobs):
    report = json.loads((jobs.run(jobs.spec(stage=3), 2) / "run_report.json").read_text())
    assert report["parameter_bytes_by_rank"] == pytest.approx([2 * report["total_parameters"]] * 2, rel=0.02)
