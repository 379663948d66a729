"""The methods that PEFT has too: it loads our export, and gives the same logits and gradients."""

import peft
import peft.optimizers
import pytest
import torch
import transformers

from launcher import load
from launcher.export.adapter import Adapter
from launcher.export.description import Description
from launcher.export.folder import write_adapter
from launcher.plan.kernels import Kernels
from launcher.spec.objectives import SftSpec
from tests.support import oracle, stock, tiny

LORA = {"r": 3, "alpha": 5}
METHODS = {
    "lora": LORA,
    "dora": LORA | {"dora": True},
    "rslora": LORA | {"rslora": True},
    "prompt": {"type": "prompt", "length": 5},
    "ia3": {"type": "ia3"},
    "prefix": {"type": "prefix", "length": 4, "bottleneck": None},
}
FUSED = Kernels(True, matrices="blocked", piece_tokens=20)
CASES = [
    (name, method)
    for name in ("llama", "qwen2", "gpt2", "bloom", "flan_t5", "bart", "roberta", "bert")
    for method in METHODS
    if method != "prefix" or name not in tiny.ENCODERS + tiny.ENCODER_DECODERS
] + [(name, "prefix") for name in ("qwen3", "gemma2", "phi3", "gpt_neox", "opt", "gptj")]


def exported(ours, folder):
    model, spec = ours.network.model, ours.spec
    description = Description(spec.model, "", spec.method, "fp32", {}, [1], SftSpec())
    write_adapter(folder, Adapter.of(model, torch.Tensor.detach), model, ours.source.tokenizer, description)
    return folder


def assert_same_gradients(ours, theirs):
    """Matched by their values, as the two name and shape them differently."""
    others = [parameter for parameter in theirs.parameters() if parameter.grad is not None]
    for name, parameter in ours.parameters.items():
        [twin] = [other for other in others if torch.isin(parameter.detach(), other.detach()).all()]
        shared = torch.isin(twin.detach(), parameter.detach())
        torch.testing.assert_close(parameter.grad.flatten(), twin.grad[shared], rtol=1e-3, atol=2e-5, msg=name)


@pytest.mark.parametrize(("name", "method"), CASES)
def test_logits_and_gradients(model_folder, tmp_path, name, method):
    ours = stock.Ours(model_folder(name), name, METHODS[method], kernels=None if name == "qwen2" else FUSED)
    theirs = peft.PeftModel.from_pretrained(
        stock.model_of(model_folder(name), ours.labels), exported(ours, tmp_path / "a")
    ).eval()
    for key, parameter in theirs.named_parameters():
        parameter.requires_grad_(any(part in key for part in ("lora_", "ia3_", "prompt_encoder", "modules_to_save")))
    expected = torch.cat([stock.logits_of(theirs, *example) for example in ours.examples])
    called = torch.cat([stock.logits_of(ours.network.model, *example) for example in ours.examples])
    stock.mean_loss(theirs, ours.examples).backward()
    ours.loss()
    assert ours.network.path.name == {"bloom": "padded", "bart": "padded"}.get(name, ours.network.path.name)
    assert (ours.network.path.name == "fused") == (name in ("llama", "qwen3", "gemma2", "phi3"))
    for found in (called, ours.network.logits(ours.batch)):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-4)
    assert_same_gradients(ours, theirs)


def test_the_prefix_network_is_that_of_peft(model_folder, tmp_path):
    ours = stock.Ours(model_folder("gpt2"), "gpt2", {"type": "prefix", "length": 4, "bottleneck": 7})
    config = peft.PrefixTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=4, prefix_projection=True, encoder_hidden_size=7
    )
    theirs = peft.get_peft_model(stock.model_of(model_folder("gpt2")), config).eval()
    for parameter, twin in zip(ours.parameters.values(), theirs.prompt_encoder.parameters(), strict=True):
        twin.data.copy_(parameter)
    loaded = peft.PeftModel.from_pretrained(stock.model_of(model_folder("gpt2")), exported(ours, tmp_path / "a"))
    (expected := stock.mean_loss(theirs, ours.examples)).backward()
    assert [ours.loss().item(), stock.mean_loss(loaded, ours.examples).item()] == pytest.approx(
        [expected.item()] * 2, abs=1e-5
    )
    assert_same_gradients(ours, theirs)


def test_qlora_equals_peft_on_a_base_that_transformers_quantised(tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", intermediate_size=64)
    ours = stock.Ours(base, "llama", LORA, quantize=4, kernels=Kernels(True, piece_tokens=20))
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    packed = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    theirs = peft.PeftModel.from_pretrained(packed, exported(ours, tmp_path / "a"), is_trainable=True).train()
    (expected := stock.mean_loss(theirs, ours.examples)).backward()
    assert ours.loss().item() == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6, prefix_projection=True),
        peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
        peft.LoraConfig(use_dora=True, init_lora_weights=False),
    ],
    ids=["prompt", "prefix", "ia3", "lora"],
)
def test_a_job_starts_from_a_folder_of_peft(jobs, model_folder, tmp_path, config, request):
    theirs, rows = peft.get_peft_model(stock.model_of(model_folder("llama")), config).eval(), tiny.make_rows(4)
    theirs.save_pretrained(tmp_path / "a")
    run = jobs.run(jobs.spec(rows=rows, method={"type": request.node.callspec.id, "init_from": str(tmp_path / "a")}))
    expected = stock.mean_loss(theirs, stock.encoded(model_folder("llama"), rows)).item()
    assert oracle.metrics(run)[0]["train/loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("method", ["prompt", "prefix"])
def test_answers_behind_a_root_equal_those_of_peft(jobs, model_folder, method):
    run, prompts = jobs.run(jobs.spec(method=METHODS[method])), [row["prompt"] for row in tiny.make_rows(5)]
    tuned, theirs = load(run), peft.PeftModel.from_pretrained(stock.model_of(model_folder("llama")), run / "adapter")
    expected = []
    for inputs in (tuned.tokenizer(prompt, return_tensors="pt") for prompt in prompts):
        answer = theirs.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
        expected.append(tuned.tokenizer.decode(answer[answer != 1]))
    assert tuned.generate_many(prompts, 6) == [tuned.generate(prompt, 6) for prompt in prompts] == expected


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_lora_plus_gives_b_its_own_rate(jobs, model_folder, tmp_path, stage):
    base, rows = model_folder("llama"), tiny.make_rows(4)
    start = oracle.random_adapter(base, tmp_path / "start")
    method = {"init_from": start, "lr_ratio": 8}
    run = jobs.run(
        jobs.spec(rows=rows, stage=stage, method=method, train={"max_steps": 3, "max_grad_norm": 0}), 1 + bool(stage)
    )
    theirs = oracle.peft_model(base, start, trainable=True)
    optimizer = peft.optimizers.create_loraplus_optimizer(theirs, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8)
    for line in oracle.metrics(run):
        (loss := oracle.mean_loss(theirs, oracle.encode(base, rows))).backward()
        assert line["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
        optimizer.step()
        optimizer.zero_grad()


def test_adafactor_is_factored_and_equals_that_of_transformers(jobs, model_folder):
    base, rows = model_folder("llama"), tiny.make_rows(4)
    spec = jobs.spec(
        rows=rows, method="full", optimizer={"type": "adafactor"}, train={"max_steps": 2, "max_grad_norm": 0}
    )
    jobs.run(spec, ranks=2)
    run = jobs.run(jobs.changed(spec, train={"max_steps": 4}))
    theirs = oracle.stock_model(base)
    optimizer = transformers.Adafactor(theirs.parameters(), lr=1e-3, scale_parameter=False, relative_step=False)
    for _ in range(4):
        oracle.mean_loss(theirs, oracle.encode(base, rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(oracle.result_tensors(run), theirs.state_dict(), rtol=0, atol=1e-5)
    state = stock.stored(run / "checkpoints" / "step-4")
    assert state["parameters/lm_head.weight/exp_avg_sq_row"].shape == (tiny.VOCABULARY,)
    assert "parameters/lm_head.weight/exp_avg_sq" not in state
