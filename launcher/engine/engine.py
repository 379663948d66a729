"""One update from any number of passes on any number of ranks."""

import logging
import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from launcher.data.batch import Batch
from launcher.data.cutting import Cutter
from launcher.engine.backend import deepspeed, read_whole
from launcher.engine.checkpoint import Checkpoint
from launcher.engine.device import release
from launcher.engine.guard import OverflowGuard
from launcher.engine.optimizer import WEIGHT, OptimizerState, make_optimizer
from launcher.engine.ranks import Ranks
from launcher.models.network import HELPER, Computation, Network
from launcher.models.weights import trainable_parameters
from launcher.objectives.base import Loss, Objective
from launcher.spec.job import OptimizerSpec

log = logging.getLogger(__name__)


Trainable = dict[str, dict[str, Tensor]]
"""By parameter, its weight and optimizer state as whole tensors."""


@dataclass(frozen=True)
class Update:
    """Over all ranks."""

    loss: float  # before the update
    means: dict[str, float]  # of each term, and of the parts of terms that are watched
    grad_norm: float  # before clipping
    applied: bool


class Engine:
    """Every rank must call each method."""

    def __init__(
        self,
        network: Network,
        optimizer: OptimizerSpec,
        config: dict[str, Any],
        ranks: Ranks,
        guard: OverflowGuard,
        filler: Batch,
        micro_batch_tokens: int,
    ) -> None:
        """`filler` is a small batch for passes that only keep a rank in step with the others."""
        self.ranks, self.guard, self.filler, self.micro_batch_tokens = ranks, guard, filler, micro_batch_tokens
        self.stage: int = config["zero_optimization"]["stage"]
        self._optimizer_spec, self._config = optimizer, config
        self._start(network)

    def _start(self, network: Network) -> None:
        self.network, config, guard = network, self._config, self.guard
        helping = trainable_parameters(network.helper) if network.helper else {}
        self.parameters = trainable_parameters(network.model) | {HELPER + name: p for name, p in helping.items()}
        self._optimizer = make_optimizer(self._optimizer_spec, list(self.parameters.values()))
        own: dict[str, Any] = {"timers": {"throughput": {"enabled": False}}}  # they wait for the GPU in every pass
        if self.stage == 0:
            own["gradient_clipping"] = 0.0  # `_clip` does it
        self._engine = deepspeed().initialize(model=network, optimizer=self._optimizer, config=deepcopy(config) | own)[
            0
        ]
        if self.stage == 3:
            for buffer in network.buffers():  # DeepSpeed moves nothing of a model that was loaded in shards
                buffer.data = buffer.data.to(network.device)
            for parameter in network.family.head.parameters():  # the chunked loss reads them without calling the head
                deepspeed().zero.register_external_parameter(network, parameter)
        if self.stage == 0:
            self._engine.enable_backward_allreduce = self.ranks.count > 1
            self._optimizer.register_step_pre_hook(self._clip)
        if guard.fp16:  # on each fp32 gradient as it arrives, so that DeepSpeed only ever sees true ones
            for parameter in self.parameters.values():
                parameter.register_hook(lambda gradient: gradient / guard.loss_scale)
        network.train()

    @property
    def cutter(self) -> Cutter:
        return self.network.cutter(self.micro_batch_tokens, self.ranks.rank, self.ranks.count)

    def forward(self, computation: Computation) -> Tensor:
        return self._engine(computation)

    def update(self, objective: Objective, batches: Sequence[Batch], lr: float) -> Update:
        """Take one step. `batches` are this rank's, and may be none."""
        work = objective.workload(batches)
        own = work.counts | work.watched
        table = self.ranks.table([work.passes, *own.values()])
        counts = dict(zip(own, table[:, 1:].sum(0).tolist(), strict=True))
        # From stage 2 on, each pass is a collective.
        passes = int(table[:, 0].max()) if self.stage >= 2 else max(1, work.passes)

        totals = {term: torch.zeros((), dtype=torch.float64, device=self.network.device) for term in counts}
        # DeepSpeed averages over ranks, and the step's loss is a sum over them.
        scale = self.ranks.count * self.guard.loss_scale
        weights = {term: work.weights.get(term, 1) * scale / max(1, counts[term]) for term in work.counts}
        for batch in batches:
            for loss in objective.losses(self.forward, batch):
                for one in (loss, *loss.beside):
                    for name in filter(None, (one.term, one.watched)):
                        totals[name] += one.total.detach()
                self._backward(loss, weights)
        self._fill(objective, passes - work.passes)
        self._step(lr)
        sums = self.ranks.table([*map(float, totals.values())]).sum(0).tolist()
        means = {name: total / max(1, counts[name]) for name, total in zip(counts, sums, strict=True)}
        mean = sum(work.weights.get(term, 1) * means[term] for term in work.counts)
        means = {name: value for name, value in means.items() if counts[name] or name in work.counts}
        norm = float(self._norm if self.stage == 0 else self._engine.get_global_grad_norm() or 0)
        applied = self._engine.was_step_applied() and (self.stage > 0 or math.isfinite(norm))
        return Update(mean, means, norm if applied else math.inf, applied)

    def _fill(self, objective: Objective, passes: int) -> None:
        for _ in range(passes):
            losses = objective.losses(self.forward, self.filler)  # held, as a pass lasts until its backward is done
            self._backward(next(losses), {})
            del losses

    def optimizer_state(self) -> OptimizerState:
        return OptimizerState(self._engine, self._optimizer, self.ranks)

    def restore(self, checkpoint: Checkpoint, objective: Objective, check_stop: Callable[[], None]) -> None:
        checkpoint.check_parameters(list(self.parameters))

        def stored(name: str) -> dict[str, Tensor]:
            check_stop()
            return checkpoint.parameter(name)

        self._write(stored, objective)

    def rebuild(
        self,
        reshape: Callable[[Trainable], Trainable],
        build: Callable[[], Network],
        settle: Callable[[], None],
        objective: Objective,
    ) -> None:
        """Go on with a network of other shapes. `settle` chooses its path. A new parameter starts without moments."""
        state = self.optimizer_state()
        held = reshape(
            {n: {key: t.to("cpu", copy=True) for key, t in state.read(p).items()} for n, p in self.parameters.items()}
        )
        del state
        self.close()
        release(self.network)
        del self.network, self.parameters
        network = build()
        for name, parameter in trainable_parameters(network.model).items():  # the probe then sees what will run
            parameter.data.copy_(held[name][WEIGHT])
        self._start(network)
        settle()
        scalars = {key: value for key, value in next(iter(held.values())).items() if not value.ndim}
        self._write(
            lambda name: held.get(name) or {WEIGHT: read_whole(self.parameters[name]).clone(), **scalars}, objective
        )

    def _write(self, tensors: Callable[[str], dict[str, Tensor]], objective: Objective) -> None:
        """Set each parameter's weight and optimizer state. A step that changes no weight first makes that state."""
        self._fill(objective, 1 if self.stage else 0)
        self._step(lr=0.0)
        for own in self._optimizer.state.values():  # a checkpoint from before the first update holds no count
            own["step"] *= 0
        state = self.optimizer_state()
        for name, parameter in self.parameters.items():
            state.write(parameter, tensors(name))

    def close(self) -> None:
        """Free the gradients and the optimizer's state."""
        if not hasattr(self, "_engine"):  # it failed while it was rebuilt
            return
        self._engine.destroy()
        self._optimizer.state.clear()
        del self._engine, self._optimizer

    def _backward(self, loss: Loss, weights: dict[str, float]) -> None:
        total = sum(one.total * weights.get(one.term, 0.0) for one in (loss, *loss.beside))
        self._engine.backward(total, scale_wrt_gas=False)

    def _step(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_ratio"]
        self._engine.step()

    def _clip(self, optimizer: Any, *_: Any) -> None:
        """At stage 0, DeepSpeed would apply a gradient that is not finite, and clip with two launches for each tensor.

        Nothing here waits for a GPU, so all of the step's Python runs while the backward pass does.
        """
        parameters = list(self.parameters.values())
        for parameter in parameters:
            if parameter.grad is None:  # as after an all-reduce
                parameter.grad = torch.zeros_like(parameter)
        self._norm = get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if limit := self._config["gradient_clipping"]:
            clip_grads_with_norm_(parameters, limit, self._norm)
        if optimizer.defaults.get("fused"):
            optimizer.found_inf = (~self._norm.isfinite()).float()  # as torch's GradScaler has it skip a step
        elif not self._norm.isfinite():
            optimizer.zero_grad()
