"""The methods, formats and metrics that users register, and how their code reaches another process.

Code is named by the caller or by the environment, and never by a spec: so no run folder or export can make any run.
"""

import json
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from launcher.errors import InputError
from launcher.spec.addresses import SCRIPT, address_of, file_of, find, run_file

Kind = Literal["method", "format", "metric"]
PLUGINS_VARIABLE, HANDED_VARIABLE = "ZEROLORA_PLUGINS", "ZEROLORA_HANDED"
REMEDY = f"For one of your own, import its module first, or name its file in {PLUGINS_VARIABLE}"


@dataclass(frozen=True)
class Plugin:
    code: Any
    """A class or a function."""
    settings: dict[str, Any] = field(default_factory=dict)
    """JSON values."""
    is_from_environment: bool = False

    @property
    def file(self) -> Path | None:
        """None for a script's or a notebook's code, which may depend on any of its variables."""
        return None if (module := self.code.__module__) in ("__main__", SCRIPT) else file_of(module)


_registered: dict[Kind, dict[str, Plugin]] = {"method": {}, "format": {}, "metric": {}}
_loaded: set[str] = set()
_importing: list[str] = []


def add(kind: Kind, name: str, code: Any, built_in: Collection[str], **settings: Any) -> None:
    """The last of a name stands, so that a notebook's cell can run again."""
    if name in built_in:
        raise InputError(f'There is a built-in {kind} called "{name}". Give yours another name.')
    if not (name.isidentifier() and name.islower()):
        raise InputError(f'"{name}" cannot name a {kind}. Use lower-case letters, digits and underscores.')
    _registered[kind][name] = Plugin(code, settings, bool(_importing))


def registered(kind: Kind) -> dict[str, Plugin]:
    """By name. The first call imports what the environment names."""
    for entry in _named():
        if entry not in _loaded and not _importing:
            with _import_of(entry):
                _import_named(entry)
    if (handed := os.environ.get(HANDED_VARIABLE)) and HANDED_VARIABLE not in _loaded and not _importing:
        with _import_of(HANDED_VARIABLE):
            _take_over(json.loads(handed))
    return _registered[kind]


def refuse_while_importing() -> None:
    if _importing:
        raise InputError(
            "train() was called while a rank or a command imported your code. Put the call under "
            '`if __name__ == "__main__":`.'
        )


def hand_over(hooks: Sequence[Any] = ()) -> dict[str, str]:
    """The variables that give a spawned rank this process's code: by its name, as nothing is ever pickled."""
    variables = {PLUGINS_VARIABLE: ",".join(_named())} if _named() else {}
    own = [
        [kind, name, address_of(plugin.code), plugin.settings]
        for kind in _registered
        for name, plugin in registered(kind).items()
        if not plugin.is_from_environment
    ]
    if not (own or hooks):
        return variables
    handed = {"path": [str(Path(entry).absolute()) for entry in sys.path], "argv": sys.argv, "plugins": own}
    handed["hooks"] = [[address_of(type(hook)), _attributes(hook)] for hook in hooks]
    return variables | {HANDED_VARIABLE: json.dumps(handed)}


def handed_hooks() -> list[Any]:
    """In a spawned rank, copies of those that `train` was given."""
    registered("method")
    hooks = []
    for address, attributes in json.loads(os.environ.get(HANDED_VARIABLE, "{}")).get("hooks", ()):
        with _import_of(HANDED_VARIABLE):
            hooks.append(hook := object.__new__(find(*address)))
        vars(hook).update(attributes)
    return hooks


def _named() -> list[str]:
    entries = filter(None, map(str.strip, os.environ.get(PLUGINS_VARIABLE, "").split(",")))
    return [str(Path(entry).expanduser().resolve()) if entry.endswith(".py") else entry for entry in entries]


@contextmanager
def _import_of(entry: str) -> Iterator[None]:
    _importing.append(entry)
    try:
        yield
        _loaded.add(entry)
    except (ValueError, AssertionError) as error:  # pydantic, which is often the caller, would blame a field
        raise RuntimeError(f"{entry}: your code failed as it was imported.") from error
    finally:
        _importing.pop()


def _import_named(entry: str) -> None:
    if not entry.endswith(".py"):
        try:
            import_module(entry)
        except ModuleNotFoundError as error:
            raise InputError(f"{PLUGINS_VARIABLE}: {entry}: {error}. Name a .py file or an installed module.") from None
    elif not (file := Path(entry)).is_file():
        raise InputError(f"{PLUGINS_VARIABLE}: {file} does not exist. Check the path.")
    elif file not in map(file_of, ("__main__", file.stem)):
        sys.path.append(str(file.parent))  # for the files beside it
        run_file(file, f"{file.stem}_plugin_{len(_loaded)}" if file.stem in sys.modules else file.stem)


def _attributes(hook: Any) -> dict[str, Any]:
    for name, value in vars(hook).items():
        try:
            is_plain = json.loads(json.dumps(value)) == value
        except (TypeError, ValueError):
            is_plain = False
        if not is_plain:
            raise InputError(
                f"Several ranks are to run, and each gets a copy of the hook {type(hook).__name__}, but its {name} "
                "is not JSON (text, numbers, lists and dicts). Make that in before_training, or pass nproc=1."
            )
    return dict(vars(hook))


def _take_over(handed: dict[str, Any]) -> None:
    sys.path += [entry for entry in handed["path"] if entry not in sys.path]
    sys.argv = handed["argv"]  # a script may read it at its top level
    found = [(kind, name, Plugin(find(*address), settings)) for kind, name, address, settings in handed["plugins"]]
    for kind, name, plugin in found:  # last, as importing may have registered others under these names
        _registered[kind][name] = plugin
