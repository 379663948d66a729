"""Hostfiles, devices, ranks from the environment, and the batch script."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from launcher import InputError
from launcher.spawn.environment import free_port, launched_place, local_rank_count
from launcher.spawn.hostfile import read_hostfile
from launcher.spec import load_spec
from launcher.spec.launch import time_limit_seconds
from tests.support import oracle
from tests.support.pool import ROOT


def test_a_hostfile_as_people_type_it(tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# ours\r\n\r\n  a.b\tslots=8  # new\r\nme@10.0.0.2 Slots = 2 max_slots=4"
    )
    assert read_hostfile(tmp_path / "hosts") == {"a.b": 8, "me@10.0.0.2": 2}
    assert read_hostfile(ROOT / "hostfile.example") == {"node-1": 8, "node-2": 8}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "does not exist"),
        ("# none\n", "no machine"),
        ("a slots=1\n\nA slots=1", "line 3: A is listed twice"),
        ("a slots=1\nb lots=8", "line 2"),
        ("a", "line 1"),
        ("a slots=0", "line 1"),
        ("-oProxyCommand=x slots=1", "line 1"),
    ],
)
def test_a_bad_hostfile_never_gives_a_quiet_run_on_one_machine(jobs, zerolora, tmp_path, text, cause):
    if text:
        (tmp_path / "hosts").write_text(text)
    spec = jobs.spec()
    result = zerolora("train", jobs.file(spec), "--hostfile", tmp_path / "hosts")
    assert (result.returncode, Path(spec["output_dir"]).exists()) == (2, False)
    assert cause in result.stderr


@pytest.mark.parametrize("visible", ["4,5", "GPU-1a2b,GPU-3c4d"])
def test_only_the_visible_devices_count(tmp_path, monkeypatch, visible):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfor n in 0 1 2 3 4 5 6 7; do echo GPU $n: H100; done\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert local_rank_count("auto") == local_rank_count(2) == 2
    with pytest.raises(InputError, match="3 ranks are asked for, but 2 GPUs"):
        local_rank_count(3)


ALLOCATION = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7"}
TASK = ALLOCATION | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "4"}


def test_plain_python_in_an_allocation_is_one_rank(monkeypatch):
    for name, value in ALLOCATION.items():
        monkeypatch.setenv(name, value)
    assert launched_place() is None


def test_torchrun_inside_a_slurm_task_decides_the_ranks(jobs, program):
    spec = jobs.spec()
    command = ["--nproc-per-node", 2, "--master-port", free_port(), "launcher/run.py", "--spec", jobs.file(spec)]
    job = program("torchrun", *command, env=TASK)
    assert job.wait() == 0, job.stdout.read()
    assert json.loads(Path(spec["output_dir"], "run_report.json").read_text())["ranks"] == 2
    oracle.assert_same_result(spec["output_dir"], jobs.run(jobs.elsewhere(spec)), 1e-6)


def test_doctor(zerolora):
    result = zerolora("doctor", "--nproc", 2)
    assert result.returncode == 0, result.stdout
    assert all(f"ok      {subject}" in result.stdout for subject in ("versions", "devices", "disk", "all-reduce"))


@pytest.mark.parametrize(
    ("limit", "seconds"), [("90", 5400), ("1:30", 90), ("2:00:05", 7205), ("1-2", 93600), ("1-0:30", 88200)]
)
def test_time_limits_as_sbatch_reads_them(limit, seconds):
    assert time_limit_seconds(limit) == seconds


def test_the_batch_script(jobs, zerolora, tmp_path):
    slurm = {"nodes": 2, "gpus_per_node": 8, "time": "12:00:00", "partition": "gpu", "account": "lab"}
    slurm |= {"setup": ["module load cuda"], "directives": ["--qos=high"]}
    spec = jobs.spec(launch={"slurm": slurm})
    script = zerolora("slurm", jobs.file(spec)).stdout
    wanted = ["nodes=2", "ntasks-per-node=8", "gres=gpu:8", "time=12:00:00", "partition=gpu", "account=lab", "qos=high"]
    assert {f"#SBATCH --{option}" for option in [*wanted, "signal=B:USR1@300", "requeue"]} < {*script.splitlines()}
    assert "\nmodule load cuda\n" in script
    assert load_spec(json.loads(script.splitlines()[-2])) == load_spec(spec)
    for text in (script, (ROOT / "slurm.example.sh").read_text()):
        subprocess.run(["bash", "-n"], input=text, text=True, check=True)


def test_a_job_that_cannot_continue_its_run_is_refused_before_it_is_queued(jobs, zerolora, tmp_path, monkeypatch):
    (tmp_path / "sbatch").write_text(f"#!/bin/sh\ncat >> {tmp_path}/queue; echo 7\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    run = jobs.run(spec := jobs.spec())
    command = ["slurm", jobs.file(spec), "--submit", "--set"]
    refused = zerolora(*command, "train.seed=1")
    assert (refused.returncode, "train.seed was 0" in refused.stderr, (tmp_path / "queue").exists()) == (2, True, False)
    assert "Submitted job 7" in zerolora(*command, "train.epochs=2").stdout
    assert "Submitted job 7" in zerolora(*command, "train.seed=1", "--restart").stdout
    assert Path(f"{run}.old-1", "adapter").is_dir() and not (run / "adapter").exists()
    assert zerolora("slurm", jobs.file(spec), "--restart").returncode == 2


@pytest.mark.parametrize(
    "slurm",
    [{"name": "a\nrm x"}, {"directives": ["--qos=a\nrm x"]}, {"directives": ["--time=5"]}, {"time": "soon"}],
    ids=str,
)
def test_slurm_settings_that_would_break_the_script(jobs, zerolora, slurm):
    result = zerolora("slurm", jobs.file(jobs.spec(launch={"slurm": slurm})))
    assert result.returncode == 2
    assert f"launch.slurm.{next(iter(slurm))}" in result.stderr
