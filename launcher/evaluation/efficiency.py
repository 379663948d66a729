"""A result's latency, throughput and memory, beside those of the model that it was made from."""

import logging
import statistics
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.engine.device import describe_hardware, return_freed_memory
from launcher.engine.usage import MIB
from launcher.errors import JobError
from launcher.export.formats import write_export
from launcher.export.trained import Trained, finished_run
from launcher.files import read_json, write_json
from launcher.methods import make_method
from launcher.models.families import family_of
from launcher.models.positions import context_of
from launcher.models.precision import DTYPES
from launcher.models.source import ModelSource
from launcher.models.weights import count_parameters, held_bytes
from launcher.spec.objectives import head_labels

log = logging.getLogger(__name__)

FILE = "efficiency_results.json"
LENGTH, WARM_UP_PASSES, TIMED_PASSES = 128, 3, 10
LEAST_PATIENCE_SECONDS = 2  # or twice the trial's own, after which a slow device does with fewer passes


@dataclass(frozen=True)
class Trial:
    device: torch.device
    batch_sizes: Sequence[int]
    seconds: float
    """For each throughput. With 0, it is that of the timed passes."""

    @classmethod
    def suiting(cls, device: torch.device, batch_sizes: Sequence[int] = (), seconds: float | None = None) -> Self:
        sizes, usual = ((32, 128), 60) if device.type == "cuda" else ((1, 32), 5)
        return cls(device, batch_sizes or sizes, usual if seconds is None else seconds)

    def measure(self, model: Any) -> dict[str, float]:
        family = family_of(model.eval())
        results: dict[str, float] = {"num_parameters": count_parameters(model)}
        for side in ("encoder", "decoder"):
            own = family.layers_of(family.stacks[side]) if side in family.stacks else None
            results[f"{side}_num_parameters"] = count_parameters(own) if own else 0
        for size in self.batch_sizes:
            ids = torch.full((size, min(LENGTH, (context_of(model.config) or LENGTH * 2) // 2)), 3, device=self.device)
            inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
            inputs |= {"decoder_input_ids": ids} if family.kind == "encoder_decoder" else {}
            inputs |= {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
            if family.classifies and model.config.pad_token_id is None:
                model.config.pad_token_id = 0  # a decoder takes no batch without one
            try:
                model.to(self.device)
                with torch.no_grad(), torch.autocast(self.device.type, model.dtype, model.dtype != torch.float32):
                    found = self._of_batch(partial(model, **inputs), size, held_bytes(model))
                results |= {f"bz{size}_{name}": value for name, value in found.items()}
            except torch.OutOfMemoryError:
                log.warning("A batch of %d does not fit, and is left out.", size)
        return results

    def _of_batch(self, forward: Callable[[], object], size: int, weights_bytes: int) -> dict[str, float]:
        with _PeakMemory() as memory:
            first = self._passes(forward, 1, 0)
        self._passes(forward, WARM_UP_PASSES, self.seconds / 6, first)
        times = self._passes(forward, TIMED_PASSES, 0)
        long_run = self._passes(forward, 1, self.seconds) if self.seconds else times
        results = {"t_mean": statistics.fmean(times), "t_std": statistics.pstdev(times)}
        for name, held in {"sm": weights_bytes, "em": weights_bytes + memory.peak, "dm": memory.peak}.items():
            results |= {f"{name}_mean": held / MIB, f"{name}_std": 0.0}
        return results | {"throughput": size / statistics.fmean(long_run)}

    def _passes(
        self, forward: Callable[[], object], count: int, seconds: float, made: Sequence[float] = ()
    ) -> list[float]:
        """The seconds of each, with those that were `made` before."""
        times = list(made)
        patience = max(LEAST_PATIENCE_SECONDS, 2 * self.seconds)
        while sum(times) < seconds or (len(times) < count and sum(times) < patience):
            started = time.perf_counter()
            forward()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - started)
        return times


class _PeakMemory(TorchDispatchMode):
    """The most bytes in tensors that were made inside. A CPU's allocator keeps no such count."""

    def __init__(self) -> None:
        super().__init__()
        self.peak, self._sizes = 0, dict[int, int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if (address := storage.data_ptr()) not in given and address not in self._sizes:
                self._sizes[address] = storage.nbytes()
                weakref.finalize(storage, self._sizes.pop, address)
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@contextmanager
def _as_served(trained: Trained) -> Iterator[Trained]:
    """Merged, where the method allows that."""
    if trained.is_whole_model or not make_method(trained.description.method).mergeable:
        yield trained
        return
    with TemporaryDirectory(prefix="zerolora-") as scratch:
        try:
            write_export(trained, "merged", folder := Path(scratch, "merged"), None)
        except JobError as error:
            log.warning("It is timed without merging. %s", error)
        yield Trained.find(folder) if folder.exists() else trained


def bench(trained: Trained, trial: Trial) -> dict[str, Any]:
    """Also kept in the run folder, if `trained` is a run's result."""
    precision, description = describe_hardware(trial.device, 1, 1).fastest_precision, trained.description
    with _as_served(trained) as served:
        results: dict[str, Any] = trial.measure(served.load(served.source(), DTYPES[precision]))
    return_freed_memory()
    base = ModelSource(description.model, labels=head_labels(description.objective))
    original = trial.measure(base.load(DTYPES[precision]))
    for size in trial.batch_sizes:
        if (key := f"bz{size}_t_mean") in results and key in original:
            results[f"bz{size}_speedup"] = original[key] / results[key]
    results |= {"original": original, "device": trial.device.type, "precision": precision}
    results |= {"threads": torch.get_num_threads(), "batch_sizes": list(trial.batch_sizes)}
    if run := finished_run(trained.folder):
        write_json(run.path / FILE, dict(sorted(results.items())))
        write_json(run.report, read_json(run.report) | {"efficiency": results})
    return results
