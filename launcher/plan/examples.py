"""The example configs in `ds_configs/`: LoRA on Llama-3.1-8B, on eight GPUs of 80 GB."""

import sys
from pathlib import Path
from typing import Any

from launcher.files import write_json
from launcher.plan.facts import DataFacts, Hardware, ModelFacts
from launcher.plan.layouts import SHARDINGS
from launcher.plan.planner import make_plan
from launcher.spec import load_spec

EXAMPLE_MODEL = ModelFacts(
    total_parameters=8_072_204_288,
    trainable_parameters=41_943_040,
    largest_module_parameters=525_336_576,
    layers=32,
    width=4096,
    heads=32,
    layer_inputs=38_912,
    layer_outputs=43_008,
    vocabulary=128_256,
    fusable=True,
)
EXAMPLE_DATA = DataFacts(examples=50_000, tokens=10_000_000, supervised_tokens=7_000_000, longest=2048, shared=0.1)
EXAMPLE_HARDWARE = Hardware(
    "cuda", ranks=8, memory_bytes=80 << 30, fastest_precision="bf16", has_flash=True, has_fp8=True
)


def example_configs() -> dict[str, dict[str, Any]]:
    configs = {}
    for stage, offload in SHARDINGS:
        zero = {"stage": stage, "offload": offload}
        spec = load_spec({"model": {"name": "llama"}, "data": {"train": "."}, "zero": zero, "output_dir": "."})
        name = f"zero{stage}.json" if offload == "none" else f"zero{stage}_offload_{offload}.json"
        configs[name] = make_plan(spec, EXAMPLE_MODEL, EXAMPLE_DATA, EXAMPLE_HARDWARE).zero_config
    return configs


if __name__ == "__main__":
    for name, config in example_configs().items():
        write_json(Path(sys.argv[1], name), config)
