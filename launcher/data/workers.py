"""Tokenising on every core."""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice

import psutil

from launcher.data.chunks import Chunk
from launcher.data.containers.base import Rows
from launcher.data.rows import Row, RowError
from launcher.errors import JobError
from launcher.spawn.signals import STOP_SIGNALS

Group = Sequence[Row | RowError]
CHUNK_ROWS, CHUNK_CHARACTERS = 500, 1 << 19
CHUNKS_WITHOUT_WORKERS = 4  # starting them would take longer
MOST_WORKERS = 12  # the process that reads cannot feed more
_work: list[Callable[[Group], Chunk]] = []


def _groups(rows: Rows) -> Iterator[Group]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += row.size if isinstance(row, Row) else 0
        if len(group) >= CHUNK_ROWS or size >= CHUNK_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def in_chunks(work: Callable[[Group], Chunk], rows: Rows) -> Iterator[Chunk]:
    """In the order of the rows. Only a few chunks are under way at a time, so memory does not grow with the file."""
    groups = _groups(rows)
    yield from map(work, islice(groups, CHUNKS_WITHOUT_WORKERS))
    process = psutil.Process()
    workers = min(
        MOST_WORKERS, len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    )
    if workers == 1 or multiprocessing.current_process().daemon or not (first := next(groups, None)):
        yield from map(work, groups)
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each worker warns that it was forked
    # Forked, as a fresh process would spend seconds on imports.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    waiting: deque[Future[Chunk]] = deque()
    try:
        for group in chain([first], groups):
            waiting.append(pool.submit(_run, group))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise JobError("A process that was tokenising the data was killed. Check the machine's memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Group], Chunk]) -> None:
    def end_with_parent() -> None:  # an orphan would hold the cache's lock for ever
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    _work.append(work)
    gc.freeze()  # or collecting would copy the parent's pages, and walk its million objects
    for number in STOP_SIGNALS:  # the parent decides what a signal means
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(group: Group) -> Chunk:
    return _work[0](group)
