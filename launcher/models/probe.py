"""Choosing the fastest path that gives the stock model's result."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from launcher.data.batch import Batch, pack
from launcher.data.example import TokenSequence
from launcher.errors import InputError
from launcher.models.families import Family, first_position
from launcher.models.network import Forward, Network
from launcher.models.paths import PaddedPath, Path, SinglePath
from launcher.models.precision import row_errors
from launcher.models.two_way_paths import packed_path
from launcher.models.weights import trainable_parameters, whole_shape
from launcher.ops.attention import AttentionOptions, tree_attention
from launcher.plan.kernels import Kernels
from launcher.spec.job import Packing

log = logging.getLogger(__name__)

TOLERANCE = 2e-3  # in fp32, paths differ by about 1e-5, and by up to 1e-3 in TF32
# Gradients of so few tokens are noisy in half precision. A kernel that is wrong is off by about 1.
GRADIENT_TOLERANCE = {torch.float32: 0.02, torch.float16: 0.3, torch.bfloat16: 0.5}
PROMPT_TOKENS, ANSWER_TOKENS, CLASS_CUTS = 10, 4, 5


def excerpt(sequence: TokenSequence) -> TokenSequence:
    """A few tokens around the start of the answer. Some models fail without the tokens that end a prompt."""
    start = max(0, sequence.answer_start - PROMPT_TOKENS)
    return sequence[start : start + PROMPT_TOKENS + ANSWER_TOKENS]


def probe_batch(sample: TokenSequence, family: Family) -> Batch:
    """Sequences of unequal length that part early, part late, and share nothing."""
    short, vocabulary = excerpt(sample), whole_shape(family.embedding.weight)[0]
    ids = np.resize(short.inputs if family.classifies else short.ids, PROMPT_TOKENS + ANSWER_TOKENS)
    ids = ids.clip(
        min=first_position(family.config), max=vocabulary - 2
    )  # RoBERTa takes a low id for padding wherever it stands

    def changed(place: int) -> np.ndarray:
        return np.insert(ids, place, (ids[place] + 1) % vocabulary)

    variants = [
        one.tolist() for one in (ids, changed(PROMPT_TOKENS // 2), changed(len(ids) - 2), np.r_[changed(0)[:3], ids])
    ]
    if family.classifies:
        # Each gives only a few logits, and rounding can be judged only on many.
        cuts = (variant[: len(variant) - cut] for cut in range(CLASS_CUTS) for variant in variants)
        return pack(TokenSequence.of(cut, [index % 2]) for index, cut in enumerate(cuts))
    start = 0 if family.kind == "decoder" else PROMPT_TOKENS
    return pack(
        TokenSequence.of(one[: start and start + n], one[start and start + n :]) for n, one in enumerate(variants)
    )


@dataclass
class Probe:
    """Every rank must run it, and all come to the same path."""

    network: Network
    forward: Forward
    batch: Batch
    on_all_ranks: Callable[[bool], bool] = bool
    training: bool = True
    """Whether gradients matter."""

    def choose_path(self, best: Packing, kernels: Kernels, fused: type[Path] | None = None) -> str | None:
        """Set the network's path. Returns why, if it packs worse than `best`."""
        network, reason = self.network, None
        with network.evaluating():
            network.take(SinglePath(network.family))
            allowed = [
                kind
                for kind in (packed_path(network.family), PaddedPath)
                if kind.packing in get_args(Packing)[get_args(Packing).index(best) :]
            ]
            expected = self._exact_logits()
            if network.family.kind == "decoder" and not network.family.classifies:
                self._check_causal(expected)
            for kind in allowed:
                if not (problem := self._problem(f"The {kind.name} path", self._try_exactly, kind, expected)):
                    break
                reason = f"the {kind.name} path cannot serve this model: {problem}"
            else:
                network.take(SinglePath(network.family))
            if network.path.packing == "packed":
                self._speed_up(kernels, fused, expected)
        if kernels.matrices == "fp8" and network.path.kernels.matrices != "fp8":
            raise InputError('train.precision: FP8 failed its check on this model and device. Set it to "bf16".')
        if kernels.matrices == "blocked" and not network.path.kernels.fused and network.family.has_anatomy:
            network.path.kernels = replace(network.path.kernels, matrices="blocked")
        network.path.settle()
        return reason

    def _speed_up(self, kernels: Kernels, fused: type[Path] | None, expected: Tensor) -> None:
        network = self.network
        if kernels.flash and self._problem("Flash attention", self._try_flash):
            kernels = replace(kernels, flash=False)
        network.take(SinglePath(network.family))
        stock = self._rounding(expected) if network.dtype != torch.float32 else 0.0
        network.take(general := packed_path(network.family)(network.family, Kernels(flash=kernels.flash)))
        # Some models, Qwen2 among them, have scores in the thousands, of which half precision keeps nothing useful.
        if stock and not self.on_all_ranks(self._rounding(expected) <= TOLERANCE + 2 * stock):
            log.info("Attention is computed in fp32, as this model's scores are too large for half precision.")
            kernels = replace(kernels, wide_scores=True)
            general.kernels = replace(general.kernels, wide_scores=True)
        if not (fused and kernels.fused):
            return
        allowed = TOLERANCE + 3 * stock
        gradient = self._gradient() if self.training else None
        unrecorded = replace(kernels, graph_tokens=0, graph_bytes=0)
        eager = replace(unrecorded, triton=False)
        for attempt in dict.fromkeys([kernels, unrecorded, eager, replace(eager, matrices="plain")]):
            means = [
                f"{attempt.matrices} weights",
                *["Triton"] * attempt.triton,
                *["graphs"] * bool(attempt.graph_tokens),
            ]
            name = f"The {fused.name} path ({', '.join(means)})"
            if not self._problem(name, self._try_fused, fused, attempt, expected, allowed, gradient):
                return
        network.take(general)

    def _problem(self, subject: str, attempt: Callable[..., str | None], *arguments: object) -> str | None:
        try:
            problem = attempt(*arguments)
        except Exception as failure:  # a model's own code, a kernel or a compiler can fail in any way
            log.debug("%s failed.", subject, exc_info=True)
            problem = str(failure).strip().partition("\n")[0] or type(failure).__name__
        if self.on_all_ranks(problem is None):
            return None
        log.info("%s is not used: %s.", subject, problem := problem or "it fails on another rank")
        return problem

    def _try_exactly(self, kind: type[Path], expected: Tensor) -> str | None:
        self.network.take(kind(self.network.family))
        return _excess(
            "it differs from the stock model", float(row_errors(self._exact_logits(), expected).max()), TOLERANCE
        )

    def _try_fused(
        self, kind: type[Path], kernels: Kernels, expected: Tensor, allowed: float, gradient: Tensor | None
    ) -> str | None:
        self.network.take(kind(self.network.family, kernels))
        problem = _excess("it differs from the stock model", self._rounding(expected), allowed)
        if not problem and (twins := self.network.path.twins(self.batch.to(self.network.device))):
            problem = _excess("its kernels differ from plain PyTorch", _distance(*zip(*twins, strict=True)), 0.1)
        if problem or gradient is None:
            return problem
        tolerance = GRADIENT_TOLERANCE[self.network.dtype] * (1.5 if kernels.matrices == "fp8" else 1)
        return _excess("its gradient differs", _distance([self._gradient()], [gradient]), tolerance)

    def _try_flash(self) -> str | None:
        network, size = self.network, self.network.family.head_size
        outer, *inputs = (
            torch.randn(
                len(self.batch.tokens), heads, size, dtype=network.dtype, device=network.device
            ).requires_grad_()
            for heads in (4, 4, 2, 2)
        )

        def results(options: AttentionOptions, flash: bool) -> list[Tensor]:
            with torch.enable_grad():
                output = tree_attention(inputs[0], inputs[1], inputs[2], self.batch.tree, options, Kernels(flash=flash))
                return [output.detach(), *torch.autograd.grad(output, inputs, outer)]

        both_ways = [AttentionOptions(size**-0.5, causal=False)]
        causal = [AttentionOptions(size**-0.5, window) for window in (None, 3)]
        cases = causal if network.family.kind == "decoder" else both_ways
        error = max(_distance(results(options, True), results(options, False)) for options in cases)
        return _excess("it differs from plain attention", error, 0.05)

    def _rounding(self, expected: Tensor) -> float:
        """Of the median row: in half precision, any path has single rows that are far off."""
        return float(row_errors(self.forward(lambda network: network.logits(self.batch)), expected).median())

    def _check_causal(self, logits: Tensor) -> None:
        """The first and the third sequence are the same up to the end of the answer."""
        first, third = (
            logits[self.batch.target_sequences == index][: PROMPT_TOKENS + ANSWER_TOKENS - 2] for index in (0, 2)
        )
        if not self.on_all_ranks(not TOLERANCE < float(row_errors(first, third).max()) < torch.inf):
            raise InputError(
                "model.name: this model sees later tokens, so it would learn to copy the answer. Name a causal model."
            )

    def _exact_logits(self) -> Tensor:
        return self.forward(lambda network: network.exact_logits(self.batch))

    def _gradient(self) -> Tensor:
        """Past the engine, which would take it for part of a step. Nothing is sharded where a fused path is tried."""
        with torch.enable_grad():
            loss = self.network.forward(lambda network: network.loss(self.batch))
            parameters = list(trainable_parameters(self.network).values())
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])


def _distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    errors = [(a - b).float().norm() / b.float().norm().clamp(min=1e-30) for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).nan_to_num(nan=torch.inf).max())


def _excess(what: str, error: float, tolerance: float) -> str | None:
    log.debug("Probe: %s by %.2g, and %.2g is allowed.", what, error, tolerance)
    return f"{what} by {error:.2g}" if error > tolerance else None
