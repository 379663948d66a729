"""Scores, answers and log-probabilities equal those of stock peft."""

import json

import pytest
import torch
from safetensors.torch import save_model

from launcher import InputError, load
from launcher.data.batch import next_tokens
from launcher.evaluation import generation
from launcher.models.precision import Float32Arithmetic
from launcher.ops.cpu_matrices import HalvedMatrix
from tests.support import oracle, tiny


@pytest.mark.parametrize(("rows", "ranks", "stage"), [(7, 1, 0), (7, 2, 3), (7, 3, 2), (1, 2, 3)])
def test_each_held_out_row_counts_once(jobs, model_folder, rows, ranks, stage):
    held_out, base = tiny.make_rows(rows, seed=1), model_folder("llama")
    spec = jobs.spec(
        stage=stage, data={"eval": {"path": jobs.data(held_out), "name": "x"}}, train={"micro_batch_tokens": 30}
    )
    run = jobs.run(spec, ranks)
    report, examples = json.loads((run / "run_report.json").read_text()), oracle.encode(base, held_out)
    for key, model in (("eval_before", oracle.stock_model(base)), ("eval", oracle.peft_model(base, run / "adapter"))):
        assert report[key]["x"]["loss"] == pytest.approx(oracle.mean_loss(model, examples).item(), abs=1e-5)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_eval_scores_a_run_a_checkpoint_and_a_spec(jobs, zerolora, method):
    spec = jobs.spec(
        method={"type": method}, data={"eval": {"path": jobs.data(tiny.make_rows(5, seed=1)), "name": "x"}}
    )
    run = jobs.run(spec)
    report = json.loads((run / "run_report.json").read_text())
    for target, key in ((run, "eval"), (run / "checkpoints" / "step-3", "eval"), (jobs.file(spec), "eval_before")):
        assert json.loads(zerolora("eval", target, "--json").stdout)["x"] == pytest.approx(report[key]["x"], rel=1e-6)
    other = json.loads(zerolora("eval", run, "--json", "--set", f"data.eval={spec['data']['train']}").stdout)
    assert len(other) == 1
    assert "x" not in other


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom"])
def test_batched_answers_equal_stock_generation_one_at_a_time(jobs, model_folder, name):
    run, prompts = jobs.run(jobs.spec(name)), ["a:", "the cat sat on a mat and " * 4]
    tuned, stock = load(run), oracle.peft_model(model_folder(name), run / "adapter")
    expected = []
    for prompt in prompts:
        ids = tuned.tokenizer(prompt, return_tensors="pt").input_ids
        answer = stock.generate(input_ids=ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        expected.append(tuned.tokenizer.decode(answer[answer != 1]))
    assert tuned.generate_many(prompts, max_new_tokens=8) == expected


def test_log_prob_is_the_sum_over_the_answer_and_its_end(jobs, model_folder):
    run, row = jobs.run(jobs.spec()), {"prompt": "the cat:", "completion": " sat on"}
    examples = oracle.encode(model_folder("llama"), [row])
    with torch.no_grad():
        mean = oracle.mean_loss(oracle.peft_model(model_folder("llama"), run / "adapter"), examples).item()
    assert load(run).log_prob(**row) == pytest.approx(-mean * (len(examples[0][0]) - examples[0][1]), abs=1e-4)


def test_generate_uses_the_form_that_was_trained(jobs, zerolora, tmp_path):
    rows = [{"q": "cat", "a": "mat"}, {"q": "dog", "a": "far"}]
    source = {"path": jobs.data(rows), "template": {"prompt": "Q: {q}\nA:", "completion": " {a}"}}
    run = jobs.run(jobs.spec(data={"train": source}, optimizer={"lr": 1e-2}, train={"max_steps": 40}))
    assert zerolora("generate", run, "--prompt", "cat", "--prompt", "Q: dog\nA:").stdout == " mat\n far\n"
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfcat\r\n\r\ndog")
    for file in (source["path"], tmp_path / "prompts.txt"):
        lines = zerolora("generate", run, "--input", file).stdout.splitlines()
        assert [json.loads(line)["answer"] for line in lines] == [" mat", " far"]


def test_a_typed_prompt_that_holds_the_templates_text_still_fills_it(jobs):
    source = {"path": jobs.data([{"q": "a", "a": "b"}]), "template": {"prompt": "{q}:", "completion": "{a}"}}
    tuned = load(jobs.run(jobs.spec(data={"train": source})))
    assert tuned.log_prob("a: b", "c") == tuned.log_prob({"q": "a: b"}, "c")


def test_a_base_that_moved_can_be_named_and_one_that_changed_is_refused(jobs, zerolora, tmp_path):
    run = jobs.run(jobs.spec(tiny.save_model(tmp_path / "base", "llama")))
    expected = zerolora("generate", run, "--prompt", "a", "--max-new-tokens", 4).stdout
    (tmp_path / "base").rename(tmp_path / "moved")
    moved = zerolora("generate", run, "--prompt", "a", "--max-new-tokens", 4, "--set", f"model.name={tmp_path}/moved")
    assert moved.stdout == expected
    tiny.save_model(tmp_path / "base", "llama", initializer_range=0.1)
    with pytest.raises(InputError, match="have changed"):
        load(run)


@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral", "gemma3"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_the_fixed_path_gives_what_stock_peft_gives_in_fp32(jobs, tmp_path, monkeypatch, name, stored):
    base = tiny.save_model(tmp_path / "base", name, dtype=stored)
    run, halved = jobs.run(jobs.spec(base, optimizer={"lr": 1e-2})), []
    times = HalvedMatrix.times
    monkeypatch.setattr(HalvedMatrix, "times", lambda *given: halved.append(1) or times(*given))
    tuned, stock, rows = load(run), oracle.peft_model(base, run / "adapter").float(), tiny.make_rows(3, seed=2)
    for row, example in zip(rows, oracle.encode(base, rows), strict=True):
        expected = -oracle.mean_loss(stock, [example]).item() * (len(example[0]) - example[1])
        assert tuned.log_prob(**row) == pytest.approx(expected, rel=2e-6)
        ids = tuned.tokenizer(row["prompt"], return_tensors="pt").input_ids
        answer = stock.generate(input_ids=ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        assert tuned.generate(row["prompt"], 20) == tuned.tokenizer.decode(answer[answer != 1])
    assert bool(halved) == (stored == torch.bfloat16 and torch.backends.quantized.engine in ("x86", "fbgemm"))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_repeated_text_takes_fewer_passes_and_wrong_guesses_leave_no_trace(jobs, model_folder, monkeypatch, name):
    row = {"prompt": "the cat sat on a mat and the dog ran far:", "completion": " the cat sat on a red mat" * 3}
    run = jobs.run(jobs.spec(name, [row], optimizer={"lr": 1e-2}, train={"max_steps": 80}))
    tuned, stock, passes = load(run), oracle.peft_model(model_folder(name), run / "adapter"), []
    monkeypatch.setattr(generation, "next_tokens", lambda *given: passes.append(given[0]) or next_tokens(*given))
    ids = tuned.tokenizer(row["prompt"], return_tensors="pt").input_ids
    answer = stock.generate(input_ids=ids, max_new_tokens=18, do_sample=False)[0, ids.shape[1] :]
    assert tuned.generate(row["prompt"], 18) == tuned.tokenizer.decode(answer[answer != 1])
    assert len(passes) < len(answer) - 1 < sum(map(len, passes))


def test_a_change_to_the_model_shows_in_every_later_call(jobs, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    tuned, row = load(jobs.run(jobs.spec(base))), {"prompt": "the cat:", "completion": " sat on"}
    model, (example,) = tuned.model, oracle.encode(base, [row])
    for _ in range(2):
        model.model.layers[0].mlp.down_proj.weight.data.mul_(-2)
        expected = -oracle.mean_loss(model, [example]).item() * (len(example[0]) - example[1])
        save_model(model, tmp_path / "saved.safetensors")  # which refuses weights that share memory
        assert tuned.generate_many([row["prompt"]] * 4, 6) == [tuned.generate(row["prompt"], 6, do_sample=False)] * 4
        assert tuned.log_prob(**row) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_hook_on_the_model_and_another_model_show_in_later_calls(jobs, model_folder, method):
    tuned, prompts = load(jobs.run(jobs.spec(method={"type": method}))), ["the cat:"] * 4
    model, before = tuned.model, tuned.generate_many(prompts, 6)
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: -output)
    assert before != tuned.generate_many(prompts, 6) == tuned.generate_many(prompts, 6, do_sample=False)
    tuned.model = other = tiny.make_model("qwen2")
    assert tuned.model is other
    assert tuned.generate_many(prompts, 6) == tuned.generate_many(prompts, 6, do_sample=False)


def test_an_answer_that_crosses_into_long_rope_is_that_of_stock_peft(jobs, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    base = tiny.save_model(tmp_path / "base", "phi3", original_max_position_embeddings=12, rope_parameters=rope)
    run = jobs.run(jobs.spec(base, [{"prompt": "the cat", "completion": " sat"}]))
    tuned, stock = load(run), oracle.peft_model(base, run / "adapter")
    for words, most in ((2, 20), (9, 3), (9, 4), (11, 1), (11, 9), (12, 9)):
        ids = tuned.tokenizer(prompt := " a" * words, return_tensors="pt").input_ids
        answer = stock.generate(input_ids=ids, max_new_tokens=most, do_sample=False, use_cache=False)[0, words + 1 :]
        assert tuned.generate(prompt, most) == tuned.tokenizer.decode(answer[answer != 1])


def test_no_prompts_give_no_answers_and_an_answer_needs_room(jobs):
    tuned = load(jobs.run(jobs.spec()))
    assert tuned.generate_many([]) == []
    with pytest.raises(InputError, match="max_new_tokens is 0"):
        tuned.generate_many(["the cat"] * 4, 0)


@pytest.mark.parametrize("bias", [True, False])
def test_fp32_arithmetic_on_large_half_precision_weights_is_that_of_fp32(bias):
    layer, x = torch.nn.Linear(300, 257, bias=bias).bfloat16(), torch.randn(3, 2, 300).transpose(0, 1)
    with torch.no_grad(), Float32Arithmetic():
        found = layer(x)
    torch.testing.assert_close(found, layer.float()(x), rtol=0, atol=1e-5)
