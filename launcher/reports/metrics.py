"""`metrics.jsonl`: one line for each step."""

import json
import math
from pathlib import Path
from typing import Any

from launcher.files import drafting


def finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_metrics(path: Path, metrics: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite(metrics)) + "\n")


def rewind_metrics(path: Path, step: int, additions: dict[str, Any]) -> None:
    """Drop the lines after `step`, which a resumed job writes again, and add to the line of `step`."""
    with drafting(path) as draft, path.open("a+b") as old, draft.open("wb") as new:
        old.seek(0)
        for line in old:
            try:
                metrics = json.loads(line)
            except ValueError:  # cut short by a kill
                break
            if metrics["step"] <= step:
                new.write(
                    json.dumps(metrics | finite(additions) if metrics["step"] == step else metrics).encode() + b"\n"
                )
