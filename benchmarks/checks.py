"""Checks on a real model that are too slow for the tests: `python -m benchmarks.checks CHECK --data FOLDER`."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import launcher
from benchmarks.models import model_folder, starting_adapter
from benchmarks.workloads import Row, random_rows, real_rows

MODEL = "HuggingFaceTB/SmolLM2-135M"
ZEROLORA = [sys.executable, "-m", "launcher"]


def write(path: Path, rows: list[Any]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def spec_for(scratch: Path, data: dict[str, Any], **sections: Any) -> dict[str, Any]:
    return {"model": {"name": MODEL}, "data": data, "output_dir": mkdtemp(dir=scratch)} | sections


def run(spec: dict[str, Any], command: list[str] | None = None) -> dict[str, Any]:
    """In a process of its own, so that the peak memory is the job's."""
    file = write(Path(spec["output_dir"] + ".json"), [spec])
    subprocess.run([*(command or [*ZEROLORA, "train"]), file], check=True, stdout=sys.stderr)
    return dict(json.loads(Path(spec["output_dir"], "run_report.json").read_text()))


def stock(adapter: str | Path, dtype: torch.dtype) -> Any:
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    return peft.PeftModel.from_pretrained(base, adapter, is_trainable=True)


def stock_loss(model: Any, rows: list[Row]) -> float:
    """One unpadded row at a time. It is back-propagated too, unless gradients are off."""
    count, total = sum(label != -100 for row in rows for label in row["labels"]), 0.0
    for row in rows:
        with torch.autocast("cpu", enabled=model.dtype == torch.bfloat16):
            logits = model(input_ids=torch.tensor([row["input_ids"]])).logits[0, :-1]
        loss = F.cross_entropy(logits.float(), torch.tensor(row["labels"][1:]), reduction="sum") / count
        if loss.requires_grad:
            loss.backward()
        total += loss.item()
    return total


def alpaca(data: Path, scratch: Path) -> None:
    """One epoch with the defaults, from the DeepSpeed launcher, and the export scored by stock peft."""
    rows = json.loads((data / "alpaca" / "alpaca_en_demo.json").read_bytes())
    held_out = write(scratch / "held-out.jsonl", rows[-64:])
    spec = spec_for(scratch, {"train": write(scratch / "train.jsonl", rows[:-64]), "eval": held_out})
    report = run(spec, [str(Path(sys.executable).with_name("deepspeed")), "launcher/run.py", "--spec"])
    command = [*ZEROLORA, "preview", spec["output_dir"] + ".json", "--json", "--set", f"data.train={held_out}"]
    examples = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    before, after = (report[key]["held-out"]["loss"] for key in ("eval_before", "eval"))
    print(f"{report['path']} path, {report['tokens_per_second']:.0f} tokens/s, loss {before:.4f} to {after:.4f}")
    with torch.no_grad():
        for dtype in (torch.float32, torch.bfloat16):
            print(f"peft in {dtype}: {stock_loss(stock(Path(spec['output_dir'], 'adapter'), dtype), examples):.4f}")


def drift(data: Path, scratch: Path) -> None:
    """200 steps in bf16 beside a plain loop over peft, then one gradient of each against that in fp32."""
    rows = real_rows("instructions", data, transformers.AutoTokenizer.from_pretrained(MODEL), 448, 0, unseen=True)
    start = starting_adapter(MODEL, scratch / "start", 16, 32)
    sections = {"schedule": {"type": "constant", "warmup": 0}, "method": {"init_from": start}}
    train = {"batch_size": 2, "shuffle": False, "precision": "bf16"}
    files = {"train": write(scratch / "train.jsonl", rows[:400]), "eval": write(scratch / "held.jsonl", rows[400:])}
    report = run(spec := spec_for(scratch, files, train=train, **sections))

    model = stock(start, torch.bfloat16)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4, weight_decay=0)
    for first in range(0, 400, 2):
        stock_loss(model, rows[first : first + 2])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        losses = report["eval_before"]["held"]["loss"], report["eval"]["held"]["loss"], stock_loss(model, rows[400:])
    print("held-out loss from {:.4f} to {:.4f}, and to {:.4f} with peft".format(*losses))

    trained, step = f"{spec['output_dir']}/adapter", rows[400:416]

    def stock_gradient(dtype: torch.dtype) -> torch.Tensor:
        stock_loss(model := stock(trained, dtype), step)
        return torch.cat([p.grad.flatten() for _, p in sorted(model.named_parameters()) if p.requires_grad])

    exact = stock_gradient(torch.float32)
    found = {"peft in bf16": stock_gradient(torch.bfloat16)}
    for name, settings in {"fused in bf16": {}, "packed in bf16": {"fused": False}, "fused in fp32": {}}.items():
        # Without momentum or clipping, Adam's first moment is the gradient.
        own = settings | {"precision": name[-4:], "max_grad_norm": None}
        files = {"train": write(scratch / "step.jsonl", step)}
        run(spec := spec_for(scratch, files, train=own, optimizer={"betas": [0, 0]}, method={"init_from": trained}))
        saved = load_file(next(Path(spec["output_dir"]).glob("checkpoints/*/*.safetensors")))
        found[name] = torch.cat([tensor.flatten() for key, tensor in sorted(saved.items()) if key.endswith("/exp_avg")])
    for name, gradient in found.items():
        print(f"{name}: the gradient is {(gradient - exact).norm() / exact.norm():.2g} from that of peft in fp32")


def length(data: Path, scratch: Path) -> None:
    """Peak memory for one example of each length."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, max_position_embeddings=16384)
    model.save_pretrained(scratch / "model")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(scratch / "model")
    for tokens in (2048, 4096, 8192, 16384):
        rows = write(scratch / "rows.jsonl", random_rows("documents", model.config.vocab_size, 1, tokens))
        report = run(
            spec_for(scratch, {"train": rows}, model={"name": str(scratch / "model")}, train={"batch_size": 1})
        )
        print(f"{tokens} tokens: {report['peak_memory_bytes'] / 1e9:.2f} GB, {report['train_seconds']:.0f} s")


def memory(data: Path, scratch: Path) -> None:
    """Planned against measured peak memory, and the pause for a checkpoint."""
    rows = json.loads((data / "alpaca" / "alpaca_en_demo.json").read_bytes())[:16]
    files = {"train": write(scratch / "rows.jsonl", rows)}
    for name in (MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2"):
        for method in ("lora", "full"):
            report = run(spec := spec_for(scratch, files, model={"name": name}, method=method, train={"batch_size": 8}))
            folder = Path(spec["output_dir"])
            planned = json.loads((folder / "plan.json").read_text())["memory_per_rank"]["total_bytes"] / 1e9
            pause = re.findall(r"Paused (\S+) s", (folder / "logs" / "rank-0.log").read_text())[0]
            measured = report["peak_memory_bytes"] / 1e9
            print(f"{name}, {method}: {planned:.2f} GB planned, {measured:.2f} measured, {pause} s pause", flush=True)
            shutil.rmtree(folder)


def sharding(data: Path, scratch: Path) -> None:
    """Each of two ranks' resident memory between steps, less that of a job on a tiny model."""
    files = {"train": write(scratch / "rows.jsonl", [{"input_ids": list(range(n, n + 8))} for n in range(4)])}
    train, used = {"batch_size": 2, "precision": "fp32", "fused": False}, []
    for name, stage in ((model_folder("tiny", scratch), 3), (MODEL, 0), (MODEL, 3)):
        spec = spec_for(scratch, files, model={"name": name}, method={"r": 1}, train=train, zero={"stage": stage})
        # The allocator is told to give back what is freed, so that what is measured is what is held.
        report = run(spec, ["env", "MALLOC_MMAP_THRESHOLD_=65536", *ZEROLORA, "train", "--nproc", "2"])
        logs = (Path(spec["output_dir"], "logs", f"rank-{rank}.log").read_text() for rank in (0, 1))
        used.append(torch.tensor([float(re.findall(r"resident_bytes (\S+)", log)[-1]) for log in logs]))
        if name == MODEL:
            held, resident = (
                torch.as_tensor(x) // 10**6 for x in (report["parameter_bytes_by_rank"], used[-1] - used[0])
            )
            print(f"stage {stage}: parameters hold {held.tolist()} MB, and {resident.tolist()} MB more is resident")


def order(data: Path, scratch: Path) -> None:
    """What train.order does to speed and loss, on 16 tasks that each put their definition before every example."""
    train: list[Any] = []
    held_out: list[Any] = []
    for name in (data / "superni" / "splits" / "default" / "train_tasks.txt").read_text().split():
        task = json.loads((data / "superni" / "tasks" / f"{name}.json").read_bytes())
        rows = [
            {
                "prompt": f"{task['Definition'][0]}\n\nInput: {row['input']}\nOutput:",
                "completion": f" {row['output'][0]}",
            }
            for row in task["Instances"][:22]
        ]
        train, held_out = train + rows[:16], held_out + rows[16:]
    files = {"train": write(scratch / "train.jsonl", train), "eval": write(scratch / "held.jsonl", held_out)}
    for seed in (0, 1):
        for how in ("independent", "by_prefix"):
            report = run(spec_for(scratch, files, train={"order": how, "seed": seed}))
            losses = " to ".join(f"{report[key]['held']['loss']:.3f}" for key in ("eval_before", "eval"))
            print(f"{how}, seed {seed}: {report['tokens_per_second']:.0f} tokens/s, held-out loss {losses}")


def profile(data: Path, scratch: Path) -> None:
    """Where the time of a step on documents goes, by operation."""
    rows = real_rows("documents", data, transformers.AutoTokenizer.from_pretrained(MODEL), 12, 512, unseen=False)
    spec = spec_for(scratch, {"train": write(scratch / "rows.jsonl", rows)}, train={"batch_size": 4})
    with torch.profiler.profile() as profiler:
        launcher.train(spec)
    events = profiler.events()
    first, *_, last = (event.time_range.end for event in events if event.name.startswith("Optimizer.step"))
    kinds = {
        "products with frozen weights": ("_linear_pointwise",),
        "LoRA products, and the head's backward product": ("::mm", "::addmm_"),
        "attention products": ("::bmm", "::baddbmm_"),
        "softmax": ("softmax", "softmax_backward_data"),
        "copies": ("::copy_", "::cat"),
    }
    spent: Counter[str] = Counter()
    for event in events:
        if first <= event.time_range.start < last:
            other = "other tensor operations" if "::" in event.name else "Python"
            spent[next((kind for kind, ends in kinds.items() if event.name.endswith(ends)), other)] += (
                event.self_cpu_time_total
            )
    spent["Python"] += last - first - spent.total()
    for kind, total in spent.most_common():
        print(f"{total / (last - first):4.0%} {kind}")


if __name__ == "__main__":
    checks = {check.__name__: check for check in (alpaca, drift, length, memory, sharding, order, profile)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    with TemporaryDirectory(prefix="zerolora-check-") as folder:
        checks[arguments.check](arguments.data, Path(folder))
