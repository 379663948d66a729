"""Train with PEFT and transformers, or TRL: `python peer_features.py TASKS FOLDER`. The last line of output is JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


def adapted(task: dict[str, Any], encoder_decoder: bool) -> Any:
    auto, kind = ("Seq2SeqLM", "SEQ_2_SEQ_LM") if encoder_decoder else ("CausalLM", "CAUSAL_LM")
    if task["task"] == "classification":
        auto, kind = "SequenceClassification", "SEQ_CLS"
    options: dict[str, Any] = {"dtype": torch.bfloat16}
    if task["quantize"]:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    config = transformers.AutoConfig.from_pretrained(task["model"])
    config.update(
        {
            name: 0.0
            for name in ("dropout_rate", "hidden_dropout_prob", "attention_probs_dropout_prob")
            if hasattr(config, name)
        }
    )
    model = getattr(transformers, f"AutoModelFor{auto}").from_pretrained(task["model"], config=config, **options)
    method = task["method"]
    match method.get("type"):
        case "prompt":
            settings = peft.PromptTuningConfig(task_type=kind, num_virtual_tokens=10)
        case "prefix":
            settings = peft.PrefixTuningConfig(
                task_type=kind, num_virtual_tokens=10, prefix_projection=True, encoder_hidden_size=576
            )
        case "ia3":
            settings = peft.IA3Config(task_type=kind)
        case _:
            variant = {"use_dora": method.get("dora", False), "use_rslora": method.get("rslora", False)}
            settings = peft.LoraConfig(task_type=kind, r=16, lora_alpha=32, target_modules="all-linear", **variant)
    return peft.get_peft_model(model, settings)


def run(task: dict[str, Any], rows_per_pass: int, folder: str) -> tuple[float, float]:
    """Seconds for a step after the first, and the first loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(task["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    apart = transformers.AutoConfig.from_pretrained(task["model"]).is_encoder_decoder
    rows = [json.loads(line) for line in Path(task["rows"]).read_text().splitlines()]
    logged: list[tuple[float, float]] = []

    class Record(transformers.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
            if "loss" in logs:
                logged.append((time.monotonic(), float(logs["loss"])))

    def encoded(row: dict[str, Any]) -> dict[str, Any]:
        if "label" in row:
            return {"input_ids": tokenizer(row["text"]).input_ids, "labels": row["label"]}
        prompt, answer = (tokenizer(row[name]).input_ids for name in ("prompt", "completion"))
        if apart:
            return {"input_ids": prompt, "labels": answer}
        answer += [tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    settings = {
        "output_dir": folder,
        "per_device_train_batch_size": rows_per_pass,
        "gradient_accumulation_steps": task["batch_size"] // rows_per_pass,
        "max_steps": task["steps"],
        "learning_rate": 1e-4,
        "optim": "adafactor" if task["optimizer"] == "adafactor" else "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "gradient_checkpointing": False,
        "bf16": True,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = datasets.Dataset.from_list(rows if task["task"] == "dpo" else [*map(encoded, rows)])
    common = {
        "model": adapted(task, apart),
        "train_dataset": data,
        "processing_class": tokenizer,
        "callbacks": [Record()],
    }
    if task["task"] == "dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**settings, max_length=None), **common)
    elif task["quantize"]:
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**settings, max_length=None), **common)
    else:
        collator = transformers.DataCollatorWithPadding if "label" in rows[0] else transformers.DataCollatorForSeq2Seq
        trainer = transformers.Trainer(
            args=transformers.TrainingArguments(**settings), data_collator=collator(tokenizer), **common
        )
    trainer.model_accepts_loss_kwargs &= not apart and "label" not in rows[0]  # or it adds up their passes' means
    trainer.train()
    return (logged[-1][0] - logged[0][0]) / (len(logged) - 1), logged[0][1]


if __name__ == "__main__":
    results = []
    for one in json.loads(sys.argv[1]):
        found = {rows: run(one, rows, sys.argv[2]) for rows in one["passes"]}
        results.append({"seconds": {rows: own[0] for rows, own in found.items()}, "loss": found[one["passes"][0]][1]})
    print(json.dumps(results))
