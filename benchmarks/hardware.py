"""How fast this device multiplies, and how many products a step cannot do without."""

import time
from typing import Any

import torch

from benchmarks.workloads import Row
from launcher.data.batch import pack
from launcher.data.example import TokenSequence


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"


def measured_flops() -> float:
    """The best rate of a large bf16 product."""
    gpu = torch.cuda.is_available()
    size = 8192 if gpu else 1536
    first, second = (torch.randn(size, size, device="cuda" if gpu else "cpu").bfloat16() for _ in range(2))
    best = float("inf")
    for _ in range(30):
        started = time.perf_counter()
        float((first @ second.T)[0, 0])
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def needed_flops(config: Any, rows: list[Row], rank: int) -> float:
    """Forward and backward through one step, with each common prefix once and logits for supervised tokens only."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    shapes = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * 3
    per_slot = sum(4 * inputs * outputs + 6 * rank * (inputs + outputs) for inputs, outputs in shapes)
    starts = [row["labels"].count(-100) for row in rows]
    batch = pack(
        TokenSequence.of(row["input_ids"][:n], row["input_ids"][n:]) for row, n in zip(rows, starts, strict=True)
    )
    layer = len(batch.tokens) * per_slot + 12 * queries * int((batch.positions + 1).sum())
    return float(config.num_hidden_layers * layer + 4 * width * config.vocab_size * len(batch.target_labels))
