"""Score rows with the trainer of transformers: `python peer_scoring.py ADAPTER ROWS NEW_TOKENS FOLDER`.

Rows are sorted by length, and each of several batch sizes is timed. The last line of output is JSON.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

GPU = torch.cuda.is_available()
SIZES = {"loss": (16, 64) if GPU else (1, 4), "generation": (64, 256) if GPU else (16, 64)}


def main(adapter: str, file: str, new_tokens: int, folder: str) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16), adapter
    )
    model.config.pad_token_id = tokenizer.pad_token_id
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    prompts = [{"input_ids": row["input_ids"][: row["labels"].count(-100)]} for row in rows]
    generation = transformers.GenerationConfig(
        max_new_tokens=new_tokens, eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.eos_token_id
    )

    def trainer(size: int, **settings: Any) -> Any:
        arguments = transformers.Seq2SeqTrainingArguments(
            folder, per_device_eval_batch_size=size, bf16=True, use_cpu=not GPU, report_to="none", **settings
        )
        generates = settings.get("predict_with_generate")
        collator = transformers.DataCollatorWithPadding if generates else transformers.DataCollatorForSeq2Seq
        return transformers.Seq2SeqTrainer(model, arguments, collator(tokenizer))

    def by_length(items: list[dict[str, list[int]]]) -> list[dict[str, list[int]]]:
        return sorted(items, key=lambda item: len(item["input_ids"]))

    found: dict[str, Any] = {"loss": {}, "generation": {}, "results": {}}
    trainer(1, prediction_loss_only=True).evaluate(rows[:2])  # to warm up
    for size in SIZES["loss"]:
        started = time.monotonic()
        trainer(size, prediction_loss_only=True).evaluate(by_length(rows))
        found["loss"][size] = time.monotonic() - started
    for size in SIZES["generation"]:
        started, ordered = time.monotonic(), by_length(prompts)
        output = trainer(size, predict_with_generate=True, generation_config=generation).predict(ordered).predictions
        found["generation"][size] = time.monotonic() - started
    widths = [
        len(ordered[min(len(ordered), (index // size + 1) * size) - 1]["input_ids"]) for index in range(len(ordered))
    ]
    answers = [row[width : width + new_tokens] for row, width in zip(output, widths, strict=True)]
    found["results"]["gen_len"] = sum(
        int(((row != tokenizer.eos_token_id) & (row >= 0)).sum()) for row in answers
    ) / len(rows)
    # The trainer averages over rows, so the mean over tokens is worked out apart.
    counts = [len(row["labels"]) - row["labels"].count(-100) for row in rows]
    with torch.no_grad():
        losses = [
            model(**{key: torch.tensor([ids], device=model.device) for key, ids in row.items()}).loss for row in rows
        ]
    found["results"]["loss"] = sum(float(loss) * count for loss, count in zip(losses, counts, strict=True)) / sum(
        counts
    )
    return found


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])))
