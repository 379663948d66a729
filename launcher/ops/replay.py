"""Recording a function's forward and backward passes as CUDA graphs, so that each takes one launch."""

import gc
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MOST_RECORDINGS = 64
Function = Callable[..., Tensor]


def bucket(size: int, least: int = 64, steps: int = 8) -> int:
    """The next of a few sizes, so that recordings are reused: multiples of `least`, and `steps` for each doubling."""
    step = max(least, (1 << size.bit_length()) // (2 * steps))
    return -(-size // step) * step


@dataclass(frozen=True)
class _Recording:
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    """The backward pass leaves their gradients in them."""
    output: Tensor
    """Also takes its own gradient."""


class _Turn:
    """Lives from a forward pass until its backward pass has run, or no longer can."""


class Replays:
    """All recordings keep their activations in the same memory, so only one pass can be under way at a time."""

    def __init__(self, device: torch.device, pool_bytes: int) -> None:
        """`pool_bytes` are set aside as one block. Blocks that a small pass had left would not serve a larger one."""
        self._device, self._pool_bytes = device, pool_bytes
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._recordings: dict[Hashable, _Recording] = {}
        self._most = MOST_RECORDINGS
        self._buffers: dict[Hashable, Tensor] = {}
        self._turn: Callable[[], _Turn | None] = lambda: None

    def __call__(self, key: Hashable, function: Function, *inputs: Tensor) -> Tensor:
        """`function(*inputs)`. Its kernels may depend only on `key` and the shapes, and its result is like input 0."""
        key = key, *((x.shape, x.requires_grad) for x in inputs)
        if not self._turn() and key not in self._recordings and len(self._recordings) < self._most:
            try:
                self._recordings[key] = self._record(function, inputs)
            except torch.OutOfMemoryError:  # while it records, the allocator cannot fall back on its cache
                self._most = 0
        if self._turn() or key not in self._recordings:
            return function(*inputs)
        self._turn = weakref.ref(turn := _Turn())
        return _Replay.apply(self._recordings[key], turn, *inputs)

    def _record(self, function: Function, inputs: Sequence[Tensor]) -> _Recording:
        for index, like in enumerate([*inputs, inputs[0]]):
            if (index, like.shape) not in self._buffers:
                self._buffers[index, like.shape] = like.detach().clone()
        *held, output = (self._buffers[index, like.shape] for index, like in enumerate([*inputs, inputs[0]]))
        recording = _Recording(torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), held, output)
        is_first = not self._recordings

        def leaves_for(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            leaves = [one.detach().requires_grad_(x.requires_grad) for one, x in zip(tensors, inputs, strict=True)]
            return leaves, [leaf for leaf in leaves if leaf.requires_grad]

        # Kernels cannot be loaded during a recording, nor may cuBLAS get its workspace for the stream there.
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream if is_first else None), torch.random.fork_rng([self._device]):
            leaves, trained = leaves_for(inputs)
            torch.autograd.grad(function(*leaves), trained, output, materialize_grads=True)
            torch.cuda.synchronize(self._device)
        if is_first:
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            leaves, trained = leaves_for(held)
            with self._capturing(recording.forward):
                torch.empty(self._pool_bytes * is_first, dtype=torch.uint8, device=self._device)
                result = function(*leaves)
                output.copy_(result.detach())
            with self._capturing(recording.backward):
                gradients = torch.autograd.grad(result, trained, output, materialize_grads=True)
                for leaf, gradient in zip(trained, gradients, strict=True):
                    leaf.detach().copy_(gradient)
        return recording

    @contextmanager
    def _capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """`torch.cuda.graph` would also empty the allocator's cache each time."""
        with ExitStack() as stack:
            if gc.isenabled():  # to free an earlier job's graph now would spoil this one
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog asks about its events
            stack.callback(graph.capture_end)
            yield


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, turn: _Turn, *inputs: Tensor) -> Tensor:
        ctx.recording, ctx.turn = recording, turn
        for buffer, x in zip(recording.inputs, inputs, strict=True):
            buffer.copy_(x)
        recording.forward.replay()
        return recording.output.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.turn:
            raise RuntimeError("A recorded pass can be back-propagated only once. Set train.compile to true.")
        recording, ctx.turn = ctx.recording, None
        recording.output.copy_(outer)
        recording.backward.replay()
        needed = zip(recording.inputs, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(buffer.clone() if need else None for buffer, need in needed)
