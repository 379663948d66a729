"""Each method on each kind of model: train, resume on another layout, export, and load."""

import json

import pytest
import torch

from launcher import InputError, ending, load
from launcher.methods import METHODS
from launcher.models.linear import dense_weight
from tests.support import oracle, stock, tiny

D, F, V, CLASSES = 32, 45, tiny.VOCABULARY, 3
SETTINGS = {
    "lora": {"r": 2},
    "prompt": {"length": 5},
    "prefix": {"length": 3, "bottleneck": 7},
    **{name: {"reduction_factor": 8} for name in ("adapter", "compacter", "parallel_adapter")},
    "lora_adapter": {"r": 2, "reduction_factor": 8},
    "unipelt": {"r": 2, "reduction_factor": 8, "length": 3, "bottleneck": 7},
}


def expected_count(method, name):
    """From the methods' definitions. `q` and `w` are the widths of the queries, and of the keys or values."""
    q, w, depths = {"llama": (D, 16, [2]), "t5": (24, 24, [2, 2, 2]), "roberta": (D, D, [2])}[name]
    layers, attentions, m = (4 if name == "t5" else 2), sum(depths), 4
    adapter, head = 2 * D * m + D + m, (D * D + D + D * CLASSES + CLASSES) * (name == "roberta")
    on_q_and_v = attentions * 2 * (2 * D + q + w)
    prefix = sum(3 * D + (D + 1) * 7 + 2 * 8 * w * depth for depth in depths)
    own = {
        "lora": attentions * 2 * (4 * D + 2 * q + 2 * w) + layers * 2 * (D + F) * (3 if name == "llama" else 2),
        "prompt": 5 * D,
        "prefix": prefix,
        "ia3": attentions * 2 * w + layers * F,
        "adapter": 2 * layers * adapter,
        "compacter": 6 * layers * (D + m) + 2**3,
        "parallel_adapter": layers * adapter,
        "embedding": V * D,
        "bitfit": layers * (q + 2 * w),
        "lm_head": V * D * (name != "roberta"),
        "layer": 2 * D * q + 2 * D * w + (6 * D if name == "roberta" else D),
        "lora_adapter": on_q_and_v + 2 * layers * adapter,
        "unipelt": on_q_and_v + 2 * layers * adapter + prefix + (D + 1) * (3 * attentions + 2 * layers),
    }
    return own[method] + head


@pytest.mark.parametrize("name", ["llama", "t5", "roberta"])
@pytest.mark.parametrize("method", METHODS)
def test_train_resume_export_and_load(jobs, model_folder, zerolora, monkeypatch, method, name):
    """Half on one rank and half on two is the run that one rank makes alone."""
    held_out = (tiny.labelled_rows if name == "roberta" else tiny.make_rows)(5, seed=1)
    spec = jobs.spec(
        name,
        method={"type": method} | SETTINGS.get(method, {}),
        data={"eval": {"path": jobs.data(held_out), "name": "x"}},
        optimizer={"lr": 3e-3, "eps": 1e-5},  # so that Adam does not blow up gradients that are only rounding
        train={"max_steps": 4, "micro_batch_tokens": 50},
        evaluate={} if name == "roberta" else {"metrics": "exact_match", "max_new_tokens": 3},
    )
    frozen, write_result = {}, ending.write_result

    def watched(folder, result):
        frozen.update((key, p.clone()) for key, p in result.model.named_parameters() if not p.requires_grad)
        return write_result(folder, result)

    monkeypatch.setattr(ending, "write_result", watched)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # so that they keep their stock form
    run = jobs.run(spec)
    halves = jobs.elsewhere(spec, train={"max_steps": 2})
    jobs.run(jobs.changed(halves, stage=3), ranks=2)
    resumed = jobs.run(jobs.changed(halves, stage=1 if name == "t5" else 2, train={"max_steps": 4}), ranks=2)
    oracle.assert_curve(resumed, [(line["train/loss"], line["train/grad_norm"]) for line in oracle.metrics(run)], 2e-4)
    oracle.assert_same_result(resumed, run, 2e-4)

    report, tuned = stock.report(run), load(run)
    assert report["eval"]["x"]["loss"] != report["eval_before"]["x"]["loss"]
    examples = stock.encoded(model_folder(name), held_out)
    assert stock.mean_loss(tuned.model, examples).item() == pytest.approx(report["eval"]["x"]["loss"], abs=1e-4)
    assert json.loads(zerolora("eval", resumed, "--json").stdout)["x"] == pytest.approx(report["eval"]["x"], rel=1e-3)
    if name != "roberta":
        answers = [json.loads(line)["prediction"] for line in (run / "predictions" / "step-4.jsonl").open()]
        assert [tuned.generate(row["prompt"], 3) for row in held_out] == answers
    if method == "full":
        assert report["trainable_parameters"] == report["total_parameters"]
        return
    assert report["trainable_parameters"] == expected_count(method, name)
    stored = sum(
        tensor.numel()
        for key, tensor in stock.stored(run / "adapter").items()
        if (key, method) != ("prompt_embeddings", "prefix")
    )
    assert stored == report["trainable_parameters"]
    base = stock.model_of(model_folder(name), stock.LABELS if name == "roberta" else None).state_dict()
    assert frozen
    assert all(torch.equal(parameter, base[key]) for key, parameter in frozen.items())


@pytest.mark.parametrize(
    ("name", "method"),
    [("llama", "ia3"), ("gpt2", "ia3"), ("qwen2", "bitfit"), ("t5", "lora"), ("flan_t5", "embedding"),
     ("bart", "layer"), ("bert", "lora"), ("bart", {"targets": "lm_head"}),
     ("llama", {"dora": True}), ("gpt2", {"dora": True, "rslora": True})],
)  # fmt: skip
def test_a_merged_export_is_a_stock_model(jobs, zerolora, model_folder, tmp_path, name, method):
    run = jobs.run(jobs.spec(name, method=method, optimizer={"lr": 1e-2}))
    result = zerolora("export", run, "--format", "merged", "--to", tmp_path / "merged")
    assert result.returncode == 0, result.stderr
    examples = stock.encoded(model_folder(name), (tiny.labelled_rows if name == "bert" else tiny.make_rows)(3))
    merged = stock.model_of(tmp_path / "merged", stock.LABELS if name == "bert" else None)
    assert stock.mean_loss(merged, examples).item() == pytest.approx(
        stock.mean_loss(load(run).model, examples).item(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("t5", "embedding"),
        ("bert", "embedding"),
        ("gpt2", "lm_head"),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_a_grown_embedding_that_is_trained_whole_loads(jobs, name, method):
    run = jobs.run(jobs.spec(name, method=method, model={"new_tokens": ["<new>"]}))
    assert len(load(run).model.get_input_embeddings().weight) == tiny.VOCABULARY + 1


@pytest.mark.parametrize("method", ["lora", "ia3", "unipelt", "prompt"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_loading_in_half_precision_rounds_no_trained_value(jobs, method, precision):
    tuned = load(run := jobs.run(jobs.spec("t5", method=method)), precision=precision)
    assert {parameter.dtype for parameter in tuned.model.parameters() if parameter.requires_grad} == {torch.float32}
    assert tuned.log_prob("a cat", "sat") == pytest.approx(load(run).log_prob("a cat", "sat"), rel=0.05)
    assert isinstance(tuned.generate("a cat", 3), str)


@pytest.mark.parametrize("method", ["lm_head", "full"])
def test_the_head_of_flan_t5_stays_its_own_when_sharded(jobs, zerolora, model_folder, method):
    spec = jobs.spec("flan_t5", rows := tiny.make_rows(4), stage=3, method=method)
    run, base = jobs.run(spec, ranks=2), stock.model_of(model_folder("flan_t5"))
    expected = stock.mean_loss(base, stock.encoded(model_folder("flan_t5"), rows)).item()
    assert oracle.metrics(run)[0]["train/loss"] == pytest.approx(expected, abs=1e-4)
    assert json.loads(zerolora("plan", jobs.file(spec), "--json").stdout)["total_parameters"] == base.num_parameters()
    tuned = load(run).model
    assert tuned.lm_head.weight is not tuned.shared.weight
    assert tuned.config.scale_decoder_outputs is False


@pytest.mark.parametrize("method", ["prompt", "prefix", "ia3", "compacter", "bitfit"])
def test_a_job_continues_from_an_export(jobs, method):
    data = {"eval": {"path": jobs.data(tiny.make_rows(3, seed=1)), "name": "x"}}
    first = jobs.run(jobs.spec("gpt2", method={"type": method} | SETTINGS.get(method, {}), data=data))
    second = jobs.run(jobs.spec("gpt2", method={"type": method, "init_from": str(first)}, data=data))
    assert stock.report(second)["eval_before"]["x"] == pytest.approx(stock.report(first)["eval"]["x"], rel=1e-5)


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("full", "lora")])
def test_half_precision_follows_single(jobs, method):
    spec = jobs.spec(method={"type": method} | SETTINGS.get(method, {}), train={"recompute_layers": 1})
    exact, half = (jobs.run(jobs.elsewhere(spec, train={"precision": name})) for name in ("fp32", "bf16"))
    for ours, theirs in zip(oracle.metrics(half), oracle.metrics(exact), strict=True):
        assert ours["train/loss"] == pytest.approx(theirs["train/loss"], abs=0.02)
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=0.1)
    assert stock.report(half)["path"] == ("packed" if method in ("layer", "unipelt") else "fused")


@pytest.mark.parametrize("name", ["t5", "flan_t5", "roberta", "bert"])
def test_encoders_stay_packed_in_half_precision(jobs, name):
    assert stock.report(jobs.run(jobs.spec(name, train={"precision": "bf16"})))["path"] == "packed"


@pytest.mark.parametrize("method", ["lora", "prompt", "prefix", "adapter", "compacter", "lora_adapter", "unipelt"])
def test_a_budget_takes_the_largest_size_within_it(jobs, zerolora, model_folder, method):
    settings = {"type": method} | ({"bottleneck": 2} if method in ("prefix", "unipelt") else {})
    base = stock.model_of(model_folder("llama")).num_parameters()

    def plan(**changes):
        return zerolora("plan", jobs.file(jobs.spec(method=settings | changes)), "--json")

    budget = 2 if method == "compacter" else 5
    chosen = json.loads(plan(budget=budget).stdout)
    knob = chosen["reasons"]["method"].split()[0].removeprefix("method.")
    size = chosen["method"][knob]
    larger = D / (D / size + (2 if method == "compacter" else 1)) if knob == "reduction_factor" else size + 1
    assert (
        chosen["trainable_parameters"]
        <= budget / 100 * base
        < json.loads(plan(**{knob: larger}).stdout)["trainable_parameters"]
    )
    refused = plan(budget=0.01)
    assert refused.returncode == 2
    assert "the smallest" in refused.stderr


@pytest.mark.parametrize(
    ("name", "sections", "cause"),
    [
        ("roberta", {"objective": "dpo"}, "is an encoder"),
        ("roberta", {"objective": {"type": "classification", "scorer": "generation"}}, 'takes "head"'),
        ("t5", {"objective": {"type": "classification", "scorer": "head"}}, 'takes "likelihood"'),
        ("llama", {"objective": "dpo"}, 'is for objective.type "sft"'),
        ("llama", {"method": {"type": "ia3", "r": 4}}, "method.r"),
        ("llama", {"method": {"type": "bitfit", "side": "encoder"}}, "no encoder"),
        ("llama", {"method": {"type": "compacter", "n": 5}}, "does not divide"),
        ("llama", {"method": {"type": "full", "budget": 50}}, "smallest"),
        ("llama", {"method": {"type": "prompt"}, "model": {"new_tokens": ["<new>"]}}, "<new>"),
        ("llama", {"method": {"type": "prompt", "length": 511}}, "method.length"),
        ("llama", {"method": {"type": "full"}, "model": {"quantize": 4}}, "model.quantize"),
        ("llama", {"zero": {"stage": 3}, "model": {"quantize": 4}}, "model.quantize"),
        ("llama", {"zero": {"stage": 1}, "optimizer": {"type": "adafactor"}}, "factoring"),
        ("llama", {"evaluate": {"metrics": "macro_f1"}}, "has no macro_f1"),
        ("mamba", {"method": "prefix"}, "whose layers we know"),
        ("mixtral", {"method": "adapter"}, "mixture of experts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pairing_that_makes_no_sense_is_refused(jobs, name, sections, cause):
    with pytest.raises(InputError, match=cause):
        jobs.run(jobs.spec(name, **sections))


def test_an_export_that_the_format_cannot_express_is_refused(jobs, zerolora, tmp_path):
    for method, format_ in (
        ("adapter", "peft"),
        ("prompt", "merged"),
        ("bitfit", "merged"),
        ({"dora": True}, "loralib"),
    ):
        result = zerolora("export", jobs.run(jobs.spec(method=method)), "--format", format_, "--to", tmp_path / "out")
        assert result.returncode == 2, result.stderr
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("gpt2", 4), ("llama", 8), ("t5", 4)])
def test_a_quantised_run_resumes_loads_and_merges(jobs, zerolora, tmp_path, name, bits):
    base = tiny.save_model(tmp_path / "base", name, **({"d_ff": 64} if name == "t5" else {"intermediate_size": 64}))
    rows = tiny.make_rows(4, seed=1)
    spec = jobs.spec(base, model={"quantize": bits}, data={"eval": {"path": jobs.data(rows), "name": "x"}})
    run, halves = jobs.run(spec), jobs.elsewhere(spec, train={"max_steps": 1})
    jobs.run(halves)
    oracle.assert_same_result(run, jobs.run(jobs.changed(halves, stage=2, train={"max_steps": 3}), ranks=2), 1e-4)
    assert zerolora("export", run, "--format", "merged", "--to", tmp_path / "merged").returncode == 0
    for model in (tuned := load(run).model, stock.model_of(tmp_path / "merged")):
        assert stock.mean_loss(model, stock.encoded(base, rows)).item() == pytest.approx(
            stock.report(run)["eval"]["x"]["loss"], abs=1e-4
        )
    key, layer = next((key, layer) for key, layer in tuned.named_modules() if getattr(layer, "matrices", None))
    exact = dense_weight(stock.model_of(base).get_submodule(key))
    assert layer.weight.numel() == 0
    assert 0 < (dense_weight(layer) - exact).norm() / exact.norm() < (0.15 if bits == 4 else 0.01)
