"""Jobs on two hosts, over ssh, pdsh, OpenMPI and torchrun."""

import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from launcher import InputError, JobError
from tests.support import faults, oracle
from tests.support.processes import are_gone, assert_saved_its_last_step, steps_logged, wait_for
from tests.support.sites import ADDRESSES

WORKER = ["launcher/run.py", "--spec"]


@pytest.mark.parametrize("launcher", ["ssh", "mpi"])
def test_a_prepared_hub_model_trains_from_an_awkward_folder(
    hosts, jobs, prepared, assert_as_one_rank, awkward, launcher
):
    data = shutil.copy(prepared["data"]["train"], awkward)
    spec = jobs.changed(
        prepared, stage=3, data={"train": data}, output_dir=str(awkward / "run"), launch={"launcher": launcher}
    )
    hosts.run("zerolora", "train", jobs.file(spec), "--hostfile", hosts.folder / "hostfile", cwd=awkward)
    assert_as_one_rank(spec)


def test_deepspeed_over_pdsh(hosts, jobs, assert_as_one_rank):
    spec = jobs.spec(stage=2)
    # Never with a timeout: interrupted, this launcher kills by name.
    job = hosts.start("deepspeed", "-H", hosts.folder / "hostfile", *WORKER, jobs.file(spec))
    assert "The result is in" in job.communicate()[0]
    assert_as_one_rank(spec)


@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_a_launcher_started_on_each_host(hosts, jobs, assert_as_one_rank, launcher):
    spec = jobs.spec(stage=1)
    options = ["-H", hosts.folder / "hostfile", "--no_ssh"] if launcher == "deepspeed" else ["--nnodes", 2]
    options += ["--master_addr", ADDRESSES[0], "--master_port", 29611]
    both = [
        hosts.start(launcher, *options, "--node_rank", host, *WORKER, jobs.file(spec), host=host) for host in (0, 1)
    ]
    outputs = [job.communicate(timeout=120)[0] for job in both]
    assert [job.returncode for job in both] == [0, 0], outputs
    assert_as_one_rank(spec)


def test_mpirun_inside_a_slurm_task_decides_the_ranks(hosts, jobs, assert_as_one_rank):
    spec = jobs.spec()
    task = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "4"}
    options = ["--allow-run-as-root", "-n", 2, "--oversubscribe", "--bind-to", "none"]
    hosts.run("mpirun", *options, sys.executable, *WORKER, jobs.file(spec), env=task)
    assert_as_one_rank(spec)


@pytest.mark.parametrize(
    ("launcher", "trouble"),
    [("ssh", "signal"), ("ssh", "launcher dies"), ("ssh", "rank dies"), ("mpi", "signal"), ("mpi", "launcher dies")],
)
def test_stopping_across_hosts_and_a_secret_that_stays_in_the_environment(hosts, jobs, launcher, trouble):
    spec = jobs.spec(
        train={"max_steps": 1_000_000}, launch={"launcher": launcher, "hostfile": str(hosts.folder / "hostfile")}
    )
    env = {"HF_TOKEN": "hf_secret_value", "NCCL_DEBUG": "WARN"}
    job = hosts.start("zerolora", "train", jobs.file(spec), env=env)
    wait_for(lambda: steps_logged(spec) >= 2 or job.poll() is not None)
    ranks = hosts.ranks()
    assert [rank.environ().items() >= env.items() for rank in ranks] == [True, True]
    for process in hosts.processes():
        with suppress(psutil.Error):
            assert env["HF_TOKEN"] not in " ".join(process.cmdline())

    if trouble == "rank dies":
        ranks[1].kill()
        assert f"On {ADDRESSES[1]}: Rank 1 was ended by SIGKILL" in job.communicate(timeout=40)[0]
    else:
        job.send_signal(signal.SIGINT if trouble == "signal" else signal.SIGKILL)
    wait_for(lambda: are_gone(ranks), 40)
    assert job.wait(20) == {"signal": 75, "launcher dies": -signal.SIGKILL, "rank dies": 1}[trouble]
    if trouble != "rank dies":
        assert_saved_its_last_step(spec)
    assert not any(
        env["HF_TOKEN"].encode() in p.read_bytes() for p in Path(spec["output_dir"]).rglob("*") if p.is_file()
    )


def test_without_a_shared_file_system_the_job_says_so_at_the_start(hosts, jobs):
    spec = jobs.spec(output_dir=str(hosts.folder / "private" / "run"))
    output = hosts.run("zerolora", "train", jobs.file(spec), "--hostfile", hosts.folder / "hostfile", expected=2)
    assert "shared file system" in output
    assert "loss" not in output


def test_doctor_reaches_each_host(hosts, tmp_path):
    output = hosts.run("zerolora", "doctor", "--hostfile", hosts.folder / "hostfile")
    assert all(f"ok      {subject}" in output for subject in (*ADDRESSES, "all-reduce"))
    (tmp_path / "hosts").write_text(f"{ADDRESSES[0]} slots=1\n127.0.0.1 slots=1\n")  # whose host key is unknown
    output = hosts.run("zerolora", "doctor", "--hostfile", tmp_path / "hosts", expected=1)
    assert "FAILED  127.0.0.1" in output


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_is_too_small_or_fills_up(jobs, small_disk):
    def fill(leaving):
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - leaving))

    spec = jobs.spec(train={"epochs": 2}, checkpoint={"every_steps": 2, "keep": 1}, output_dir=str(small_disk / "run"))
    fill(leaving=100_000)
    with pytest.raises(InputError, match=r"needs 174,720 bytes, and .* has \d+,\d+ free"):
        jobs.run(spec)
    (small_disk / "filler").unlink()
    with faults.after_step(3, lambda: fill(leaving=50_000)), pytest.raises(JobError, match="No space left") as failure:
        jobs.run(spec)
    assert failure.value.exit_code == 1
    assert [path.name for path in (small_disk / "run" / "checkpoints").iterdir()] == ["step-2"]
    (small_disk / "filler").unlink()
    oracle.assert_same_result(jobs.run(spec), jobs.run(jobs.elsewhere(spec)))
