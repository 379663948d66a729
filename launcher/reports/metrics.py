"""`metrics.jsonl`: one line for each step."""

import json
import math
from pathlib import Path
from typing import Any


def finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def append_metrics(path: Path, metrics: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite(metrics)) + "\n")


def rewind_metrics(path: Path, step: int) -> None:
    """Drop the lines after `step`, which a resumed job writes again, and a line that a kill cut short."""
    with path.open("a+b") as file:
        file.seek(0)
        kept_bytes = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except ValueError:
                break
            kept_bytes += len(line)
        file.truncate(kept_bytes)
