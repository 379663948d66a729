"""Methods: what is trainable."""

from typing import Any

from launcher.methods.base import Method
from launcher.methods.full import Full
from launcher.methods.lora import Lora

METHODS: dict[str, type[Method]] = {"lora": Lora, "full": Full}


def make_method(spec: Any) -> Method:
    return METHODS[spec.type](spec)
