"""Train with TRL or Unsloth. It runs in the peer's own environment: `python peer.py TASKS.json`.

The tasks share a model. Each step appends a line to its task's `metrics` file, with the keys that zerolora's own has.
"""

import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Any


def load_model(task: dict[str, Any], longest: int) -> tuple[Any, Any]:
    settings, rank = task["settings"], {"r": task["r"], "lora_alpha": task["alpha"], "target_modules": task["targets"]}
    if task["peer"] == "unsloth":
        os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
        import unsloth  # before the libraries that it patches

    import peft
    import torch
    import transformers

    if task["peer"] == "unsloth":
        recompute = "unsloth" if settings.get("gradient_checkpointing", True) else False
        model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
            task["model"],
            max_seq_length=longest,
            dtype=torch.bfloat16,
            load_in_4bit=False,
            use_exact_model_name=True,
            use_gradient_checkpointing=recompute,
        )
        model = unsloth.FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=recompute, **rank)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
        base = transformers.AutoModelForCausalLM.from_pretrained(task["model"], dtype=torch.bfloat16)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **rank))
    return model, tokenizer


def main(tasks: list[dict[str, Any]]) -> None:
    model, tokenizer = load_model(tasks[0], max(task["longest"] for task in tasks))

    import torch

    for task in tasks:
        while task["settings"]["rows_per_pass"]:
            try:
                train(model, tokenizer, task)
                break
            except torch.OutOfMemoryError:
                task["settings"]["rows_per_pass"] //= 2
                model.zero_grad()


def train(model: Any, tokenizer: Any, task: dict[str, Any]) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl
    from safetensors.torch import load_file

    peft.set_peft_model_state_dict(model, load_file(Path(task["adapter"], "adapter_model.safetensors")))
    Path(task["metrics"]).write_text("")
    if gpu := torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    class Record(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
            if "loss" in logs:
                line = {"train/loss": float(logs["loss"]), "train/grad_norm": float(logs["grad_norm"])}
                line |= {"perf/unix_time": time.time(), "gpu_bytes": torch.cuda.max_memory_reserved() if gpu else 0}
                with Path(task["metrics"]).open("a") as file:
                    print(json.dumps(line | {"settings": task["settings"]}), file=file)

    class InFileOrder(trl.SFTTrainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(self.train_dataset)

    rows = [json.loads(line) for line in Path(task["rows"]).read_text().splitlines()]
    for row in rows:
        row["completion_mask"] = [int(label != -100) for label in row["labels"]]
    settings = dict(task["settings"])
    rows_per_pass = settings.pop("rows_per_pass")
    config = trl.SFTConfig(
        output_dir=str(Path(task["metrics"]).parent),
        per_device_train_batch_size=rows_per_pass,
        gradient_accumulation_steps=task["batch_size"] // rows_per_pass,
        max_steps=len(task["step_tokens"]),
        learning_rate=task["lr"],
        lr_scheduler_type="constant",
        warmup_steps=0,
        weight_decay=0.0,
        max_grad_norm=1.0,
        optim="adamw_torch_fused",
        bf16=True,
        use_cpu=not gpu,
        max_length=None if settings.get("padding_free") else task["longest"],
        completion_only_loss=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    dataset = datasets.Dataset.from_list(rows)
    InFileOrder(
        model=model, args=config, train_dataset=dataset, processing_class=tokenizer, callbacks=[Record()]
    ).train()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
