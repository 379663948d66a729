"""Whole jobs on one device. `make test` runs them on the CPU, and `make gpu-check` on a GPU."""

import pytest
import torch

from launcher import Stopped, load
from tests.support import oracle, stock, tiny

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
    spec = jobs.changed(spec, zero={"stage": stage, "offload": offload}, train={"precision": precision})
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
