"""Writing checkpoints, mostly while training goes on."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from launcher.engine.checkpoint import FORMAT, MANIFEST
from launcher.engine.engine import Engine
from launcher.engine.loop import Hook, Progress
from launcher.engine.ranks import Ranks
from launcher.errors import JobError
from launcher.files import draft_of, file_digest, publish, remove, sync, write_json
from launcher.reports.logs import FILE_ONLY
from launcher.reports.run_folder import RunFolder, checkpoint_step
from launcher.spec.job import CheckpointSpec
from launcher.state import Stateful

log = logging.getLogger(__name__)

FILE_BYTES = 1 << 28


class SaveCheckpoints(Hook):
    """Saves when the spec says, when the job stops, and after the last step, so that a run can be made longer."""

    name = "checkpoints"

    def __init__(
        self, spec: CheckpointSpec, folder: RunFolder, parts: Sequence[Stateful], ranks: Ranks, buffer_bytes: int
    ) -> None:
        """A save pauses the job until no more than `buffer_bytes` of this rank's copies are left to write."""
        self._files_ahead = max(1, buffer_bytes // FILE_BYTES - 1)
        self._spec, self._folder, self._parts, self._ranks = spec, folder, parts, ranks
        self._writers = ranks.for_thread("checkpoints")
        self._thread = ThreadPoolExecutor(1)
        self._counted = False
        self._commit: Future[None] | None = None
        self._last_save = time.monotonic()

    def before_training(self, progress: Progress, engine: Engine) -> None:
        self._ranks.on_first(lambda: self._set_aside_after(progress.step))
        self._last_save = time.monotonic()

    def after_step(self, progress: Progress, engine: Engine) -> None:
        spec, commit = self._spec, self._commit
        late = spec.every_minutes is not None and time.monotonic() - self._last_save >= 60 * spec.every_minutes
        failed = commit is not None and commit.done() and commit.exception() is not None
        ending = progress.finished or progress.stop_reason is not None
        # Clocks and threads differ between ranks, and the decision must not.
        by_count = (spec.every_steps and progress.step % spec.every_steps == 0) or (
            spec.every_epochs and progress.ended_epoch and progress.ended_epoch % spec.every_epochs == 0
        )
        if not self._ranks.all(not late and not failed) or ending or by_count or progress.best_step == progress.step:
            self._wait()
            self._save(progress, engine)
            self._counted = bool(by_count)
        if ending:
            self._wait()

    def catch_up(self) -> None:
        """Finish a save that steps or epochs called for, so that a kill never loses more than their interval."""
        if self._counted:
            self._wait()

    def close(self) -> None:
        self._thread.shutdown(wait=self._ranks.count == 1)

    def _wait(self) -> None:
        commit, self._commit = self._commit, None
        if commit:
            commit.result()

    def _save(self, progress: Progress, engine: Engine) -> None:
        started, step = time.monotonic(), progress.step
        target = self._folder.checkpoints / f"step-{step}"
        states = {part.name: part.state() for part in self._parts}
        extras = {f"parts/{part}/{name}": t for part, state in states.items() for name, t in state.tensors.items()}
        files: dict[str, Future[dict[str, Any]]] = {}
        for tensors in _in_files(self._own_tensors(engine, extras)):
            for earlier in list(files.values())[: max(0, len(files) + 1 - self._files_ahead)]:
                earlier.exception()  # only waits: a failure is raised on all ranks together
            name = f"rank-{self._ranks.rank}-{len(files)}.safetensors"
            files[name] = self._thread.submit(_write_file, draft_of(target) / name, tensors)
        manifest = {"format": FORMAT, "step": step, "parts": {part: state.values for part, state in states.items()}}
        self._commit = self._thread.submit(
            self._finish, target, manifest, files, [progress.best_step, *progress.kept_steps]
        )
        self._last_save = time.monotonic()
        log.info("Paused %.3f s to save step %d.", self._last_save - started, step, extra=FILE_ONLY)

    def _own_tensors(self, engine: Engine, extras: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Every rank takes part in reading each parameter, and the one with the least so far keeps it."""
        state, loads = engine.optimizer_state(), [0] * self._ranks.count
        for name, parameter in engine.parameters.items():
            tensors, keeper = state.read(parameter), loads.index(min(loads))
            loads[keeper] += sum(tensor.numel() for tensor in tensors.values())
            if keeper == self._ranks.rank:
                yield from ((f"parameters/{name}/{key}", tensor) for key, tensor in tensors.items())
        if self._ranks.is_first:
            yield from extras.items()

    def _finish(
        self, target: Path, manifest: dict[str, Any], files: dict[str, Future[dict[str, Any]]], kept: list[int | None]
    ) -> None:
        def commit() -> None:
            write_json(draft_of(target) / MANIFEST, manifest | {"files": entries})
            publish(target)
            for damaged in self._folder.checkpoints.glob("damaged-step-*"):
                if int(damaged.name.rpartition("-")[2]) <= manifest["step"]:
                    remove(damaged)
            if self._spec.keep != "all":
                for old in self._folder.checkpoint_folders()[self._spec.keep :]:
                    if checkpoint_step(old) not in kept:
                        remove(old.rename(draft_of(old)))  # renamed first, so that no half of one is ever seen

        try:
            with self._writers.together():
                own = {name: file.result() for name, file in files.items()}
            entries = {name: entry for share in self._writers.gather(own) for name, entry in share.items()}
            self._writers.on_first(commit)
        except JobError as error:
            if self._ranks.is_first:
                remove(draft_of(target))
            raise JobError(
                f"{target} could not be saved: {error}. Earlier checkpoints are intact, and the same command resumes."
            ) from None

    def _set_aside_after(self, step: int) -> None:
        """Checkpoints that were passed over are kept aside until a newer one is whole."""
        for folder in self._folder.checkpoint_folders():
            if checkpoint_step(folder) > step:
                remove(aside := folder.with_name(f"damaged-{folder.name}"))
                folder.rename(aside)


class CatchUp(Hook):
    """Goes first, so that a save overlaps the next step and is whole before that step is logged."""

    name = "catch up"

    def __init__(self, saver: SaveCheckpoints) -> None:
        self._saver = saver

    def after_step(self, progress: Progress, engine: Engine) -> None:
        self._saver.catch_up()


def _in_files(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Copies on the host, as training goes on to change the originals."""
    file: dict[str, Tensor] = {}
    size = 0
    for key, tensor in tensors:
        file[key] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= FILE_BYTES:
            yield file
            file, size = {}, 0
    if file:
        yield file


def _write_file(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise JobError(str(error)) from None
    sync(path)
    return {"bytes": path.stat().st_size, "xxh3_128": file_digest(path), "tensors": list(tensors)}
