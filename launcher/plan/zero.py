"""Rendering the DeepSpeed config."""

from typing import Any

from launcher.plan.facts import Hardware, ModelFacts
from launcher.plan.memory import Layout
from launcher.spec import JobSpec

BUCKET_VALUES = 50_000_000  # DeepSpeed allocates each bucket in full, and its default is 2 GB


def render_zero_config(spec: JobSpec, layout: Layout, model: ModelFacts, hardware: Hardware) -> dict[str, Any]:
    on_gpu = hardware.device == "cuda"
    zero: dict[str, Any] = {"stage": layout.stage}
    if layout.stage >= 1:
        zero |= {
            "reduce_bucket_size": min(BUCKET_VALUES, model.trainable_parameters),
            "allgather_bucket_size": BUCKET_VALUES,
            # DeepSpeed refuses to overlap at stage 1 when the caller accumulates.
            "overlap_comm": on_gpu and layout.stage >= 2,
        }
    if layout.stage == 3:
        # Ranks that gather a few layers ahead, and keep only small tensors whole, each hold about their share.
        layer = min(BUCKET_VALUES * 4, model.width * model.layer_outputs)
        zero |= {
            "stage3_prefetch_bucket_size": layer,
            "stage3_max_live_parameters": model.largest_module_parameters + 2 * layer,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 10 * model.width,
        }
    host = {"device": "cpu", "pin_memory": on_gpu}
    if layout.offload != "none":
        zero["offload_optimizer"] = host
    if layout.offload == "all":
        zero["offload_param"] = host
    return {
        # The loop cuts and weighs micro-batches itself, so DeepSpeed sees one sample and no accumulation.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": spec.train.max_grad_norm or 0.0,
        # These modes would cast the trainable weights. The model runs under autocast instead.
        "bf16": {"enabled": False},
        "fp16": {"enabled": False},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
