"""Trouble that a rank runs into, made through the public hooks of torch and logging."""

import logging
import os
import resource
import signal
import sys
import time
from contextlib import ExitStack, contextmanager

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


def overflow_in_step_1(_):
    return _overflow_in_step(1)


def overflow_in_step_2(_):
    return _overflow_in_step(2)


@contextmanager
def _overflow_in_step(number):
    """One rank's gradient is infinite in one step."""
    active = [True] * (number == 1)

    def spoil(module, inputs, output):
        if active and is_last_rank() and type(module).__name__ == "LoraLinear" and output.requires_grad:
            output.register_hook(lambda gradient: gradient * torch.inf)

    with (
        torch.nn.modules.module.register_module_forward_hook(spoil),
        after_step(number - 1, lambda: active.append(True)),
        after_step(number, active.clear),
    ):
        yield


def signalled_after_25(_):
    return signalled_after(25)


@contextmanager
def _on_forward(action):
    """Calls `action` with the number of tokens, whenever the last rank embeds some."""

    def hook(module, inputs):
        if isinstance(module, torch.nn.Embedding) and is_last_rank():
            action(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(hook):
        yield


@contextmanager
def signalled_while_scoring_step_2(_):
    armed = []

    def stop(_):
        if armed and not torch.is_grad_enabled():
            signal.raise_signal(signal.SIGUSR1)

    with after_step(1, lambda: armed.append(True)), _on_forward(stop):
        yield


def _on_audit_event(matches, action):
    """Python's audit hooks cannot be removed, so this one is switched off instead."""
    active = [True]

    def hook(event, arguments):
        if active and event == "open" and matches(str(arguments[0])):
            active.clear()
            action()

    sys.addaudithook(hook)
    stack = ExitStack()
    stack.callback(active.clear)
    return stack


def signalled_while_tokenising(spec):
    return _on_audit_event(
        lambda path: path == spec["data"]["train"] and is_last_rank(), lambda: signal.raise_signal(signal.SIGTERM)
    )


def signalled_while_exporting(_):
    return _on_audit_event(lambda path: ".model.draft" in path, lambda: signal.raise_signal(signal.SIGTERM))


def slow_tokenising(spec):
    return _on_audit_event(lambda path: path == spec["data"]["train"] and is_last_rank(), lambda: time.sleep(4))


@contextmanager
def short_of_memory(_):
    """Under `ulimit -v`, where running out is an error that a job can answer, one rank fits 60 tokens at most."""

    def check(tokens):
        if tokens > 60 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 45, limits[1]))
    try:
        with _on_forward(check):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextmanager
def writes_fail_after_step_3(_):
    """On one rank, no file can grow past 20 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with after_step(3, lambda: is_last_rank() and resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
