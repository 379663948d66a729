"""Noticing that the job has been asked to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def handling_stop_signals(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    def handler(number: int, _: FrameType | None) -> None:
        handle(signal.Signals(number))

    # Python allows handlers in the main thread only.
    in_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in STOP_SIGNALS if in_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)


class StopRequest:
    """Remembers a signal until the ranks reach a point where they can act on it together."""

    def __init__(self, *, watch_parent: bool = False) -> None:
        self._signal: signal.Signals | None = None
        self._parent = os.getppid() if watch_parent else None

    def note(self, received: signal.Signals) -> None:
        if received == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C does not wait for a save
        self._signal = received

    def reason(self) -> str | None:
        if self._signal:
            return self._signal.name
        return "the end of its launcher" if self._parent not in (None, os.getppid()) else None
