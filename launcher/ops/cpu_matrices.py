"""Frozen fp32 matrices for inference on a CPU, where a pass over few tokens takes as long as reading its weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import Tensor

from launcher.ops.matrices import BlockedMatrix, Matrix, PlainMatrix

ROWS_IN_CACHE = 256


class HalvedMatrix(Matrix):
    """A copy in fp16, which FBGEMM widens as it reads. Inputs and sums stay in fp32."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, None)

    @staticmethod
    def can_hold(weight: Tensor) -> bool:
        """Whether it loses less than fp32's own rounding, as weights do that were stored in 16 bits."""
        lost = torch.stack([rows.half().float().sub_(rows).norm() for rows in weight.split(ROWS_IN_CACHE)]).norm()
        return bool(lost <= weight.norm() * torch.finfo(torch.float32).eps / 2)

    def times(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        # Past the wrapper, which would search its arguments in Python first.
        product = torch.ops.quantized.linear_dynamic_fp16.op(x, self._packed)
        return product if added is None else product.add_(added)


class UnblockedMatrix(BlockedMatrix):
    """oneDNN's product, without a copy. Unlike torch's own, it uses every thread for a few rows too."""

    def __init__(self, weight: Tensor) -> None:
        self.values = weight


def fastest_matrices(weights: Sequence[Tensor]) -> list[Matrix]:
    """Copies are made only if they leave half of the free memory."""
    has_room = sum(weight.nbytes for weight in weights) < psutil.virtual_memory().available
    may_halve = has_room and torch.backends.quantized.engine in ("x86", "fbgemm")

    def form(weight: Tensor) -> type[Matrix]:
        if not weight.numel():
            return PlainMatrix
        if may_halve and HalvedMatrix.can_hold(weight):
            return HalvedMatrix
        return UnblockedMatrix if torch.backends.mkldnn.is_available() else PlainMatrix

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # FBGEMM makes each copy on one thread
        made = [pool.submit(form(weight), weight.contiguous()) for weight in weights]
    return [matrix.result() for matrix in made]
