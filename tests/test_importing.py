"""Slow imports leave the interpreter as they found it."""

import gc
import importlib
import sys

import pytest

from launcher import importing


def test_a_hidden_module_can_be_imported_afterwards_and_a_callers_objects_stay_collectable(tmp_path, monkeypatch):
    for name in ("optional_extra", "needed_library"):
        (tmp_path / f"{name}.py").write_text("VALUE = 1")
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(importing, "_process_is_ours", False)
    frozen = gc.get_freeze_count()
    with importing.importing(hidden="optional_extra"):
        importlib.import_module("needed_library")
        with pytest.raises(ImportError):
            importlib.import_module("optional_extra")
    loaded = importlib.import_module("optional_extra")
    with importing.importing(hidden="optional_extra"):
        assert importlib.import_module("optional_extra") is loaded
    assert gc.isenabled()
    assert gc.get_freeze_count() <= frozen
