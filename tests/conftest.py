import atexit
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

# Before any library reads them: no test needs the network, or touches the user's caches.
os.environ.update(HF_HOME=tempfile.mkdtemp(prefix="zerolora-tests-"), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
if not re.search(r"-m ?gpu", " ".join(sys.argv)):  # the other tests start more ranks than a machine may have GPUs
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
atexit.register(shutil.rmtree, os.environ["HF_HOME"], ignore_errors=True)

import hypothesis
import pytest
import torch

import launcher
from tests.support import tiny
from tests.support.pool import ROOT, RankPool

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")
# ZeRO-3 would otherwise keep a tiny model whole, which hides its faults.
FULLY_SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """The folder of the tiny model of a name. Tests must not change it."""
    return cache(lambda name: tiny.save_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def pools():
    made = {ranks: RankPool(ranks) for ranks in (2, 3)}
    yield made
    for pool in made.values():
        pool.close()


class Jobs:
    """Writes specs, and runs them. By default: tiny Llama, LoRA, fp32, file order, a constant rate."""

    def __init__(self, folder, model_folder, pools):
        self.folder, self._model_folder, self._pools = folder, model_folder, pools
        self._numbers = itertools.count()

    def data(self, rows):
        return tiny.write_rows(self.folder / f"rows-{next(self._numbers)}.jsonl", rows)

    def spec(self, base="llama", rows=None, stage=None, **sections):
        spec = {
            "model": {"name": base if Path(base).is_absolute() else self._model_folder(base)},
            "data": {"train": self.data(rows or (tiny.labelled_rows if base in tiny.ENCODERS else tiny.make_rows)(9))},
            "method": {},
            "optimizer": {"lr": 1e-3},
            "schedule": {"type": "constant", "warmup": 0},
            "train": {"batch_size": 4, "precision": "fp32", "shuffle": False},
            "output_dir": str(self.folder / f"run-{next(self._numbers)}"),
        }
        if base == "remote":
            spec["model"]["trust_remote_code"] = True
        return self.changed(spec, stage, **sections)

    def changed(self, spec, stage=None, **sections):
        spec = dict(spec)
        if stage is not None:
            spec["zero"] = {"stage": stage}
        if stage == 3:
            (self.folder / "zero3.json").write_text(json.dumps({"zero_optimization": FULLY_SHARDED}))
            spec["zero"] = {"config": str(self.folder / "zero3.json")}
        for name, value in sections.items():
            spec[name] = spec.get(name, {}) | value if isinstance(value, dict) else value
        return spec

    def elsewhere(self, spec, stage=None, **sections):
        return self.changed(spec, stage, output_dir=str(self.folder / f"run-{next(self._numbers)}"), **sections)

    def file(self, spec):
        path = self.folder / f"spec-{next(self._numbers)}.json"
        path.write_text(json.dumps(spec))
        return str(path)

    def run(self, spec, ranks=1, fault=None):
        """`fault` names a function of `tests.support.faults`."""
        prepare = fault and f"tests.support.faults:{fault}"
        if ranks > 1:
            self._pools[ranks].train(spec, prepare)
        else:
            with resolve_name(prepare)(spec) if prepare else nullcontext():
                launcher.train(spec, nproc=1)
        return Path(spec["output_dir"])


@pytest.fixture
def jobs(tmp_path, model_folder, pools):
    return Jobs(tmp_path, model_folder, pools)


@pytest.fixture
def zerolora(capsys, monkeypatch):
    """Runs a command in this process, and returns its exit code, output and messages."""
    from launcher.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["zerolora", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return subprocess.CompletedProcess(arguments, exit_.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def program():
    """Starts a program of this environment at the repository's root. Whatever is still running is ended."""
    started = []

    def start(name, *arguments, env=None, **options):
        command = [sys.executable if name == "python" else str(Path(sys.executable).with_name(name))]
        options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        started.append(subprocess.Popen([*command, *map(str, arguments)], env=os.environ | (env or {}), **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
