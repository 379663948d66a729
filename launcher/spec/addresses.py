"""Naming a user's class or function so that another process can find it, even in a script."""

import sys
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.errors import InputError

SCRIPT = "__zerolora_script__"  # in a spawned rank, the module of the script that called `train`


def run_file(file: Path, name: str) -> ModuleType:
    found = spec_from_file_location(name, file)
    assert found and found.loader
    sys.modules[name] = module = module_from_spec(found)
    found.loader.exec_module(module)
    return module


def file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).resolve() if file and Path(file).suffix == ".py" and Path(file).is_file() else None


def address_of(code: Any) -> list[str | None]:
    """The module, the name within it, and a script's file."""
    module, name = code.__module__, getattr(code, "__qualname__", f"<{type(code).__name__}>")
    if "<" in name or (module == "__main__" and not file_of(module)):
        raise InputError(
            f"Several ranks are to run, and they cannot import {name}. Define it at the top level of a .py file and "
            "import it from there (in a notebook, %%writefile makes one), or pass nproc=1."
        )
    return [module, name, str(file_of(module)) if module == "__main__" else None]


def find(module: str, name: str, script: str | None) -> Any:
    home = (sys.modules.get(SCRIPT) or run_file(Path(script), SCRIPT)) if script else import_module(module)
    try:
        return reduce(getattr, name.split("."), home)
    except AttributeError:
        raise InputError(
            f'A rank cannot import {name} from {script or module}. Define it outside `if __name__ == "__main__":`.'
        ) from None
