"""What is exported loads in the stock libraries, and equals what was trained."""

import json

import loralib
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher import InputError, JobError, load
from launcher.export import peft as peft_format
from tests.support import oracle, tiny

IDS = torch.tensor([[0, 5, 200, 2, 3, 7, 300]])
QUESTIONS = [{"instruction": "the cat", "output": "sat on a mat"}, {"instruction": "a dog", "output": "ran"}]


def assert_same_logits(model, other, ids=IDS, tolerance=1e-4):
    torch.testing.assert_close(model(input_ids=ids).logits.float(), other(input_ids=ids).logits, rtol=0, atol=tolerance)


def exported(zerolora, run, format_, *options):
    to = run.with_name(f"{run.name}-{format_}")
    result = zerolora("export", run, "--format", format_, "--to", to, *options)
    assert result.returncode == 0, result.stderr
    return to


@pytest.mark.parametrize("name", ["llama_tied", "gpt2", "gpt_neox", "gemma2", "opt", "mixtral", "remote"])
def test_a_merged_model_loads_in_stock_transformers(jobs, zerolora, model_folder, name):
    run = jobs.run(jobs.spec(name, optimizer={"lr": 1e-2}))
    merged = exported(zerolora, run, "merged")
    assert_same_logits(oracle.stock_model(merged), oracle.peft_model(model_folder(name), run / "adapter"))
    assert load_file(merged / "model.safetensors").keys() == load_file(f"{model_folder(name)}/model.safetensors").keys()
    assert load(merged).generate("a:", 3) == load(run).generate("a:", 3)


def test_a_merge_into_bf16_sums_in_fp32_and_rounds_once(jobs, zerolora, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    run = jobs.run(jobs.spec(base, optimizer={"lr": 2e-4}, train={"precision": "bf16"}))
    expected = oracle.peft_model(base, run / "adapter").merge_and_unload().state_dict()
    found = load_file(exported(zerolora, run, "merged") / "model.safetensors")
    torch.testing.assert_close(found, {name: tensor.bfloat16() for name, tensor in expected.items()}, rtol=0, atol=0)


def test_a_merge_that_rounding_spoils_fails_and_leaves_nothing(jobs, zerolora, tmp_path):
    model = tiny.make_model("llama")
    model.lm_head.weight.data += 50  # the same on every logit, so it only uses up digits
    model.save_pretrained(tiny.save_model(tmp_path / "base", "llama"))
    run = jobs.run(jobs.spec(str(tmp_path / "base")))
    result = zerolora("export", run, "--format", "merged", "--to", tmp_path / "merged", "--precision", "bf16")
    assert result.returncode == 1
    assert "--precision fp32" in result.stderr
    assert not list(tmp_path.glob("*merged*"))


def test_large_models_are_written_in_several_files(jobs, monkeypatch):
    whole = jobs.run(jobs.spec("mixtral", method={"type": "full"}))
    monkeypatch.setattr("launcher.export.whole_model.FILE_BYTES", 10_000)
    monkeypatch.setattr("launcher.engine.saving.FILE_BYTES", 100_000)
    run = jobs.run(jobs.spec("mixtral", method={"type": "full"}))
    assert len(list(run.glob("model/*.safetensors"))) > 2 < len(list(run.glob("checkpoints/*/*.safetensors")))
    assert_same_logits(oracle.stock_model(run / "model"), oracle.stock_model(whole / "model"), tolerance=0)
    assert_same_logits(load(run / "checkpoints" / "step-3").model, oracle.stock_model(whole / "model"))


def test_loralib_files_load_in_stock_loralib_and_come_after_each_epoch(jobs, zerolora, model_folder):
    method = {"r": 2, "alpha": 6, "targets": "c_attn", "enable_lora": [True, False, True]}
    spec = jobs.spec("gpt2", stage=3, method=method, export={"loralib_every_epoch": True}, train={"epochs": 2})
    run = jobs.run(jobs.changed(spec, optimizer={"lr": 1e-2}), 2)
    assert sorted(path.name for path in (run / "loralib").iterdir()) == ["finetune_0.pt", "finetune_1.pt"]
    state = torch.load(exported(zerolora, run, "loralib"), weights_only=True)
    torch.testing.assert_close(state, torch.load(run / "loralib" / "finetune_1.pt", weights_only=True), rtol=0, atol=0)
    torch.testing.assert_close(dict(state), loralib.lora_state_dict(load(run).model), rtol=0, atol=0)

    model = oracle.stock_model(model_folder("gpt2"))
    for block in model.transformer.h:
        layer = loralib.MergedLinear(
            32, 96, 2, 6, enable_lora=method["enable_lora"], fan_in_fan_out=True, merge_weights=False
        )
        layer.weight, layer.bias = block.attn.c_attn.weight, block.attn.c_attn.bias
        block.attn.c_attn = layer
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    assert_same_logits(model, load(run).model)


def test_our_loralib_file_keeps_its_layout_and_scale(jobs, zerolora, model_folder):
    run = jobs.run(jobs.spec("gpt_neox", method={"alpha": 5, "enable_lora": [True] * 3}, optimizer={"lr": 1e-2}))
    continued = jobs.run(jobs.spec("gpt_neox", method={"init_from": str(exported(zerolora, run, "loralib"))}))
    expected = oracle.mean_loss(load(run).model, oracle.encode(model_folder("gpt_neox"), tiny.make_rows(4)))
    assert oracle.metrics(continued)[0]["train/loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_any_checkpoint_exports_and_nothing_is_overwritten(jobs, zerolora):
    run = jobs.run(jobs.spec(train={"max_steps": 4}, checkpoint={"every_steps": 3}))
    to = exported(zerolora, run / "checkpoints" / "step-3", "peft")
    expected = oracle.result_tensors(jobs.run(jobs.spec()))
    torch.testing.assert_close(load_file(to / "adapter_model.safetensors"), expected, rtol=0, atol=0)
    assert zerolora("export", run, "--format", "merged", "--to", to).returncode == 2


@pytest.mark.parametrize(("name", "saved"), [("llama", ["lm_head", "norm"]), ("llama_tied", ["embed_tokens"])])
def test_lora_with_a_fully_trained_module_is_whole_under_zero_3(jobs, zerolora, model_folder, name, saved):
    spec = jobs.spec(name, method={"modules_to_save": saved})
    run = jobs.run(jobs.elsewhere(spec, stage=3), 2)
    oracle.assert_same_result(run, jobs.run(spec), 1e-5)
    tensors = oracle.result_tensors(run)
    assert tensors["base_model.model.lm_head.weight"].shape == (tiny.VOCABULARY, 32)
    assert all(tensor.any() for tensor in tensors.values())
    assert_same_logits(oracle.peft_model(model_folder(name), run / "adapter"), load(run).model)
    refused = zerolora("export", run, "--format", "loralib", "--to", run.with_name("lost.pt"))
    assert refused.returncode == 2
    assert "would lose" in refused.stderr


@pytest.mark.parametrize("name", ["llama_tied", "llama", "gemma3"])
@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (3, 2)])
@pytest.mark.parametrize("token", ["new", "never trained"])
def test_an_end_of_turn_token_is_trained_exported_and_stops_generation(
    jobs, zerolora, tmp_path, name, stage, ranks, token
):
    base, end = tiny.save_model(tmp_path / "base", name), "<|new|>" if token == "new" else "<|end|>"
    if token == "never trained":  # as in a base model: the same row as its unused neighbours
        model = tiny.make_model(name)
        model.get_output_embeddings().weight.data[[3, 329, 330]] = model.get_output_embeddings().weight.data[3].clone()
        model.save_pretrained(base)
    (tmp_path / "chat.jinja").write_text(tiny.CHATML.replace("<|end|>", end))
    settings = {"chat_template": str(tmp_path / "chat.jinja"), "new_tokens": [end] * (token == "new")}
    spec = jobs.spec(base, QUESTIONS, stage, model=settings, optimizer={"lr": 2e-2}, train={"max_steps": 30})
    run = jobs.run(spec, ranks)
    assert any("trainable_tokens" in key for key in oracle.result_tensors(run))

    merged = exported(zerolora, run, "merged")
    tokenizer, model = AutoTokenizer.from_pretrained(merged), AutoModelForCausalLM.from_pretrained(merged)
    messages = [{"role": "user", "content": "the cat"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]) == f"sat on a mat{end}"
    assert model.config.tie_word_embeddings == (name != "llama")
    assert load(run).generate("the cat") == "sat on a mat"
    for other in (model, peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")):
        assert_same_logits(other, load(run).model, ids)


def test_new_tokens_continue_from_an_export_and_resume_from_a_checkpoint(jobs):
    rows = [{"prompt": "a <|new|>", "completion": " cat<|new|>"}] * 4
    spec = jobs.spec(rows=rows, model={"new_tokens": "<|new|>"}, optimizer={"lr": 1e-2}, train={"max_steps": 2})
    first = jobs.run(spec)
    continued = jobs.run(jobs.elsewhere(spec, method={"init_from": str(first / "adapter")}))
    with pytest.raises(InputError, match=r"model\.new_tokens"):
        jobs.run(jobs.spec(method={"init_from": str(first / "adapter")}))
    longer = jobs.run(jobs.changed(spec, stage=3, train={"max_steps": 3}), 2)
    assert oracle.metrics(continued)[0]["train/loss"] == pytest.approx(
        oracle.metrics(longer)[2]["train/loss"], abs=1e-5
    )


def test_a_method_that_cannot_train_a_new_token_names_it(jobs):
    with pytest.raises(InputError, match=r"<\|new\|>"):
        jobs.run(jobs.spec(model={"new_tokens": ["<|new|>"]}, method={"targets": ["lm_head"]}))


def test_an_adapter_on_a_tied_head_unties_the_merged_model(jobs, zerolora):
    run = jobs.run(jobs.spec("llama_tied", method={"targets": ["lm_head"]}, optimizer={"lr": 1e-2}))
    merged = exported(zerolora, run, "merged")
    assert not json.loads((merged / "config.json").read_text())["tie_word_embeddings"]
    assert_same_logits(oracle.stock_model(merged), load(run).model)


def test_an_export_that_reads_back_differently_fails_the_job(jobs, monkeypatch, tmp_path):
    save = peft_format.save_file
    monkeypatch.setattr(
        peft_format, "save_file", lambda t, *rest: save({k: v.half().float() for k, v in t.items()}, *rest)
    )
    with pytest.raises(JobError, match="differs from the trained model"):
        jobs.run(jobs.spec())
    assert not list(tmp_path.glob("run-*/*adapter*")) + list(tmp_path.glob("run-*/run_report.json"))


def test_an_untrained_token_inside_the_answers_is_learnt(jobs, tmp_path):
    model = tiny.make_model("llama")
    model.lm_head.weight.data[[2, 329, 330]] = model.lm_head.weight.data[2].clone()
    model.save_pretrained(tiny.save_model(tmp_path / "base", "llama"))
    rows = [{"prompt": "a:", "completion": " cat<|start|> sat"}]
    run = jobs.run(jobs.spec(str(tmp_path / "base"), rows, optimizer={"lr": 2e-2}, train={"max_steps": 30}))
    tuned = load(run)
    logits = tuned.model(tuned.tokenizer("a: cat", return_tensors="pt").input_ids).logits[0, -1]
    assert logits[2] > logits[329] + 2
    assert tuned.generate("a:") == rows[0]["completion"]


def test_gemma_stored_in_bf16_merges_into_fp32(jobs, zerolora, tmp_path):
    base = tiny.save_model(tmp_path / "base", "gemma3", dtype=torch.bfloat16)
    run = jobs.run(jobs.spec(base))
    merged = exported(zerolora, run, "merged", "--precision", "fp32")
    assert_same_logits(oracle.stock_model(merged), oracle.peft_model(base, run / "adapter"))


def test_a_run_keeps_the_template_and_the_date_that_it_began_with(jobs, zerolora, tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML
    (tmp_path / "chat.jinja").write_text(template)
    spec = jobs.spec(rows=QUESTIONS, model={"chat_template": str(tmp_path / "chat.jinja")})
    run = jobs.run(jobs.changed(spec, model={"template_date": "2001-02-03"}))
    jobs.run(jobs.changed(spec, train={"epochs": 2}))
    assert json.loads((run / "spec.json").read_text())["model"]["template_date"] == "2001-02-03"
    (tmp_path / "chat.jinja").unlink()
    to = exported(zerolora, run / "checkpoints" / "step-2", "peft")
    assert AutoTokenizer.from_pretrained(to).chat_template == template
    expected = oracle.metrics(run)[1]["train/loss"] * -1
    tuned = load(run / "checkpoints" / "step-1")
    answers = [len(tuned.tokenizer(row["output"]).input_ids) for row in QUESTIONS]  # BOS stands in for the end token
    found = sum(tuned.log_prob(row["instruction"], row["output"]) for row in QUESTIONS) / sum(answers)
    assert found == pytest.approx(expected, abs=1e-5)
