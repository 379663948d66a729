"""Whole jobs on one device. `make test` runs them on the CPU, and `make gpu-check` on a GPU."""

import json

import pytest
import torch

from launcher import Stopped, load
from tests.support import oracle, stock, tiny
from tests.support.pool import RankPool

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a job takes the GPU")),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
LAYOUTS = [(0, "none"), (1, "none"), (2, "optimizer"), (3, "none"), (3, "all")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("stage", "offload"), LAYOUTS)
@pytest.mark.parametrize(
    ("method", "precision"), [("lora", "fp32"), ("lora", "bf16"), ("lora", "fp16"), ("full", "bf16")]
)
def test_a_job_with_a_new_token_trains_resumes_and_loads(jobs, device, stage, offload, method, precision):
    rows = [row | {"completion": row["completion"] + "<|new|>"} for row in tiny.make_rows(9)]
    spec = jobs.spec(rows=rows, model={"new_tokens": "<|new|>"}, method={"type": method}, train={"max_steps": 5})
    expected = [
        (m["train/loss"], m["train/grad_norm"]) for m in oracle.metrics(jobs.run(jobs.elsewhere(spec, stage=0)))
    ]
    spec = jobs.changed(
        spec, zero={"stage": stage, "offload": offload}, train={"precision": precision, "compile": "graphs"}
    )
    with pytest.raises(Stopped):
        jobs.run(spec, fault="signalled_after_3")
    oracle.assert_curve(run := jobs.run(spec), expected, 1e-4 if precision == "fp32" else 0.3)  # norms are near 8
    assert -200 < load(run).log_prob(**rows[0]) < 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "method", "quantize"),
    [("llama", {"dora": True}, None), ("llama", "prefix", None), ("llama", "unipelt", None), ("llama", "lora", 4),
     ("t5", "lora", None), ("bart", "adapter", None), ("roberta", "lora", None)],
)  # fmt: skip
def test_methods_and_families_score_on_a_gpu_as_their_exports_do_on_a_cpu(jobs, tmp_path, name, method, quantize):
    if quantize:
        pytest.importorskip("bitsandbytes")
    base = tiny.save_model(tmp_path / "base", name, intermediate_size=64)
    rows = (tiny.labelled_rows if name == "roberta" else tiny.make_rows)(6)
    sections = {
        "model": {"quantize": quantize},
        "train": {"precision": "auto"},
        "data": {"eval": {"path": jobs.data(rows), "name": "x"}},
    }
    evaluate = {} if name == "roberta" else {"metrics": "exact_match", "max_new_tokens": 4}
    run = jobs.run(jobs.spec(base, rows, method=method, evaluate=evaluate, **sections))
    expected = stock.mean_loss(load(run, precision="fp32").model.cpu(), stock.encoded(base, rows)).item()
    assert stock.report(run)["eval"]["x"]["loss"] == pytest.approx(expected, abs=0.05)


@pytest.fixture(scope="module")
def on_a_cpu():
    pool = RankPool(1)

    def run(spec):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            pool.train(spec)
        return oracle.metrics(spec["output_dir"])

    yield run
    pool.close()


PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no dog"} for row in tiny.make_rows(9)]
COMPRESSOR = {"type": "autocompressor", "summary_length": 3, "segment_lengths": [7, 5]}
DOCUMENTS = [{"input_ids": list(range(n, 2 * n))} for n in (40, 9, 25, 31)]
PRUNE = {"sparsity": 0.3, "start": 1, "stop": 4, "events": 2}
JOBS = {
    "sft": ("qwen3", None, {}),
    "recomputed": ("gemma2", None, {"train": {"recompute_layers": 1, "micro_batch_tokens": 30}}),
    "adafactor": ("llama", None, {"optimizer": {"type": "adafactor"}}),
    "prompt": ("llama", None, {"method": "prompt"}),
    "dpo": ("llama", PAIRS, {"objective": "dpo"}),
    "classification": ("bert", None, {}),
    "compression": ("llama", DOCUMENTS, {"objective": COMPRESSOR}),
    "pruning": ("llama", None, {"prune": PRUNE}),
    "distillation": ("roberta", None, {"prune": PRUNE | {"distill": "layers"}}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("job", JOBS)
def test_a_gpu_takes_the_steps_that_a_cpu_takes(jobs, on_a_cpu, zerolora, job):
    name, rows, sections = JOBS[job]
    spec = jobs.changed(jobs.spec(name, rows, **sections), train={"max_steps": 6})
    expected = [(line["train/loss"], line["train/grad_norm"]) for line in on_a_cpu(jobs.elsewhere(spec))]
    oracle.assert_curve(jobs.run(spec), expected, 2e-3)
    run = jobs.run(jobs.elsewhere(spec, train={"precision": "bf16"}))
    assert oracle.metrics(run)[0]["train/loss"] == pytest.approx(expected[0][0], abs=0.05)
    scored = zerolora("eval", run, "--json", f"--set=data.eval={spec['data']['train']}")
    assert all(0 < scores["loss"] < 10 for scores in json.loads(scored.stdout).values())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_a_gpu_keeps_every_fast_kernel_and_answers_as_the_stock_model(jobs, tmp_path, precision):
    if precision == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no FP8 units")
    base = tiny.save_model(tmp_path / "base", "llama", hidden_size=64, intermediate_size=96, initializer_range=0.05)
    run = jobs.run(jobs.spec(base, train={"precision": precision, "compile": "graphs"}))
    plan = json.loads((run / "plan.json").read_text())
    assert all(plan[kernel] for kernel in ("fused", "flash", "triton", "graph_tokens"))
    tuned, prompts = load(run, precision="fp32"), ["the cat:", "we go on and on:"]
    assert tuned.generate_many(prompts, 8) == [tuned.generate(one, 8, do_sample=False) for one in prompts]
