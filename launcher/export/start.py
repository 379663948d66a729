"""`method.init_from`: the adapter that a job starts from."""

from pathlib import Path

from launcher.errors import InputError
from launcher.export.adapter import Adapter
from launcher.export.loralib import read_loralib
from launcher.export.peft import read_peft
from launcher.reports.run_folder import RunFolder
from launcher.spec.methods import LoraSpec, MethodSpec


def read_start(spec: MethodSpec) -> tuple[MethodSpec, Adapter | None]:
    """The adapter, and the spec completed with the adapter's settings."""
    if not isinstance(spec, LoraSpec) or not spec.init_from:
        return spec, None
    path = Path(spec.init_from)
    try:
        adapter = read_peft(RunFolder(path).result() or path) if path.is_dir() else read_loralib(path)
        if "alpha" not in adapter.settings.keys() | spec.model_fields_set:
            raise InputError(f"{path} does not hold its alpha. Set method.alpha to the value that it was trained with.")
        return adapter.complete(spec), adapter
    except (InputError, ValueError) as error:
        raise InputError(f"method.init_from: {error}") from None
