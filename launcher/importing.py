"""Slow imports. Those of torch and transformers make a million objects, which the collector would walk many times."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_process_is_ours = False


def own_process() -> None:
    """For a command or a worker. In a caller's process, objects must stay collectable, as some may hold tensors."""
    global _process_is_ours
    _process_is_ours = True


@contextmanager
def importing(*, hidden: str | None = None) -> Iterator[None]:
    """Unless it is loaded already, the `hidden` module cannot be imported inside, so an optional import skips it."""
    collecting, modules = gc.isenabled(), len(sys.modules)
    hides = hidden is not None and hidden not in sys.modules
    gc.disable()
    if hides:
        sys.modules[str(hidden)] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides:
            del sys.modules[str(hidden)]
        if _process_is_ours and len(sys.modules) > modules:
            gc.freeze()
        if collecting:
            gc.enable()
