"""What a job leaves once it has trained: its result, the model card and the report."""

import logging
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import nn

from launcher.builder import Builder
from launcher.engine.device import peak_memory_bytes, release
from launcher.engine.loop import Progress
from launcher.engine.usage import Usage
from launcher.evaluation.efficiency import Trial, bench
from launcher.export.card import Training, write_card
from launcher.export.formats import write_pruned, write_result
from launcher.export.trained import Trained, folder_source
from launcher.export.whole_model import Result
from launcher.files import write_json
from launcher.models.network import Network
from launcher.models.weights import count_parameters, held_bytes
from launcher.pruning.hook import Prune
from launcher.reports.metrics import finite
from launcher.reports.run_folder import RunFolder
from launcher.spec import JobSpec
from launcher.version import VERSION

log = logging.getLogger(__name__)

LIBRARIES = ("torch", "deepspeed", "transformers", "loralib")


@dataclass
class Ending:
    spec: JobSpec
    folder: RunFolder
    builder: Builder
    progress: Progress
    usage: Usage
    started: float

    def write(self, network: Network, facts: dict[str, Any]) -> Path:
        """Returns the result's folder. `facts` go into the report. It may free the model. Every rank must call."""
        builder, ranks, spec = self.builder, self.builder.ranks, self.spec.resolved()
        report = self._report(network) | facts
        result = self._write_result(network)
        training = Training.of(spec, report)
        ranks.on_first(lambda: write_card(result, builder.blueprint.description, builder.inputs.prompter, training))
        report["peak_memory_bytes"] = peak = max(ranks.gather(peak_memory_bytes(builder.device)))
        report["runtime_seconds"] = time.monotonic() - self.started
        report |= self.usage.report(self.progress, peak) | {"args": spec}
        ranks.on_first(lambda: write_json(self.folder.report, finite(report)))
        log.info("The result is in %s.", result)
        return result

    @property
    def _result_step(self) -> int:
        return self.progress.best_step or self.progress.step

    def _report(self, network: Network) -> dict[str, Any]:
        progress, ranks = self.progress, self.builder.ranks
        return {
            "steps": progress.step,
            "steps_left_out": progress.schedule.steps - progress.step,
            "result_step": self._result_step,
            "trainable_parameters": count_parameters(network.model, trainable_only=True),
            "total_parameters": count_parameters(network),
            "samples_seen": progress.samples_seen,
            "tokens_seen": progress.tokens_seen,
            "tokens_per_second": progress.tokens_seen / progress.step_seconds,
            "samples_per_second": progress.samples_seen / progress.step_seconds,
            "train_seconds": progress.step_seconds,
            "ranks": ranks.count,
            "parameter_bytes_by_rank": ranks.gather(held_bytes(network)),
            "path": network.path.name,
            "versions": {"zerolora": VERSION} | {library: version(library) for library in LIBRARIES},
        }

    def _write_result(self, network: Network) -> Path:
        builder, description = self.builder, self.builder.blueprint.description

        def load(folder: Path) -> nn.Module:
            return builder.load(folder_source(folder, description))

        tokenizer = builder.inputs.source.tokenizer
        result = Result(network.model, tokenizer, description, builder.ranks, load, builder.check_stop)
        return write_result(self.folder.path, result)


@dataclass
class PrunedEnding(Ending):
    """The result is a merged model, which is then timed."""

    prune: Prune

    def write(self, network: Network, facts: dict[str, Any]) -> Path:
        result = super().write(network, facts | {"pruning": self.prune.report()})
        self.builder.ranks.on_first(lambda: bench(Trained.find(result), Trial.suiting(self.builder.device, seconds=0)))
        return result

    def _write_result(self, network: Network) -> Path:
        def write() -> str:
            self.prune.write_masks(self.folder.path / "masks.safetensors")
            return str(write_pruned(self.folder.path, self.folder.checkpoints / f"step-{self._result_step}"))

        release(network)
        return Path(self.builder.ranks.on_first(write))
