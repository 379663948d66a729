"""Trouble that a rank runs into, made through the public hooks of torch and logging."""

import logging
import os
import signal
from contextlib import contextmanager

import torch


@contextmanager
def after_step(number, action):
    class Watch(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(f"Step {number}:"):
                action()

    logging.getLogger("launcher").addHandler(watch := Watch())
    try:
        yield
    finally:
        logging.getLogger("launcher").removeHandler(watch)


def is_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def signalled_after(number):
    """One rank gets SIGTERM."""
    return after_step(number, lambda: is_last_rank() and signal.raise_signal(signal.SIGTERM))


def signalled_after_3(_):
    return signalled_after(3)


@contextmanager
def overflow_in_step_2(_):
    """One rank's gradient is infinite in one step."""
    active = []

    def spoil(module, inputs, output):
        if active and is_last_rank() and type(module).__name__ == "LoraLinear" and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.inf)

    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        after_step(1, lambda: active.append(True)),
        after_step(2, active.clear),
    ):
        yield
