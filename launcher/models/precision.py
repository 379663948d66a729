"""The precision that a model computes in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from launcher.spec.job import TrainPrecision

DTYPES: dict[TrainPrecision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES["fp8"] = torch.bfloat16  # all but the frozen products
# Element-wise operations promote by themselves. These would refuse mixed inputs, or hand on half precision.
_WITH_WEIGHTS = {"linear", "addmm", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "conv1d"}
_WITH_WEIGHTS |= {"layer_norm", "rms_norm", "group_norm", "grouped_mm", "_grouped_mm"}


class Float32Arithmetic(TorchFunctionMode):
    """Compute in fp32 with weights of any precision, one weight at a time.

    Comparisons made under it are not blurred by rounding, and need no second copy of the model.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "linear" and not kwargs and _suits_onednn(*args[:2]):
            x, weight, bias = map(_widened, (*args, None)[:3])
            return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        if name in _WITH_WEIGHTS:
            return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})
        result = func(*args, **kwargs)
        if name == "to" and args[0].dtype == torch.float32 and result.dtype in (torch.float16, torch.bfloat16):
            return args[0].to(result.device)  # T5 casts to its weights' precision at every norm
        return _widened(result) if name == "embedding" else result


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """For the few rows of a check, it is up to twice as fast as torch's own product."""
    is_large = weight.is_contiguous() and weight.numel() >= 1 << 16 and x.ndim >= weight.ndim == 2 and x.numel() > 0
    return is_large and x.is_cpu and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def row_errors(logits: Tensor, expected: Tensor) -> Tensor:
    """Each row's distance over its spread. Both are `[targets, vocabulary]`; NaN gives infinity."""

    def centred(rows: Tensor) -> Tensor:
        return rows.float() - rows.float().mean(-1, keepdim=True)

    spread = centred(expected).norm(dim=-1).clamp(min=1e-12)
    return (centred(logits - expected).norm(dim=-1) / spread).nan_to_num(nan=torch.inf)
