"""Stopping, failing and hanging."""

import json
import os
import signal
import socket
from pathlib import Path

import pytest

from launcher import InputError, JobError, Stopped, train
from launcher.spawn.environment import free_port
from tests.support import oracle, tiny
from tests.support.processes import are_gone, assert_saved_its_last_step, ranks_of, wait_for

ENDLESS = {"max_steps": 1_000_000}


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "SIGUSR1 to one rank", "stop file"])
def test_all_ranks_save_the_same_step_and_exit_75(jobs, program, how):
    spec = jobs.spec(stage=2, train=ENDLESS)
    job = program("zerolora", "train", jobs.file(spec), "--nproc", 2)
    ranks = ranks_of(job, spec)
    if how == "stop file":
        Path(spec["output_dir"], "STOP").touch()
    else:
        (ranks[1] if "rank" in how else job).send_signal(getattr(signal, how.split()[0]))
    output = job.communicate()[0]
    assert job.returncode == 75, output
    assert output.count("Stopped by") == 1
    assert_saved_its_last_step(spec)
    assert are_gone(ranks)


def test_no_launcher_kills_a_rank_that_is_slow_to_save(jobs, program):
    spec = jobs.spec(train=ENDLESS)
    job = program("zerolora", "train", jobs.file(spec), "--nproc", 2)
    ranks = ranks_of(job, spec)
    ranks[1].suspend()
    job.terminate()
    with pytest.raises(Exception, match="timed out"):
        job.wait(7)  # longer than ranks get once one has failed
    ranks[1].resume()
    assert job.wait() == 75
    assert_saved_its_last_step(spec)


@pytest.mark.parametrize("way", ["zerolora", "deepspeed"])
def test_ranks_whose_launcher_died_save_and_end(jobs, program, way):
    spec = jobs.spec(train=ENDLESS)
    commands = {
        "deepspeed": ["--num_gpus", 2, "--master_port", free_port(), "launcher/run.py", "--spec", jobs.file(spec)],
        "zerolora": ["train", jobs.file(spec), "--nproc", 2],
    }
    job = program(way, *commands[way])
    ranks = ranks_of(job, spec)
    job.kill()
    job.stdout.close()
    wait_for(lambda: are_gone(ranks))
    assert_saved_its_last_step(spec)


def test_when_one_rank_dies_all_end_and_the_user_sees_why(jobs, program):
    spec = jobs.spec(train=ENDLESS)
    job = program("zerolora", "train", jobs.file(spec), "--nproc", 2)
    ranks = ranks_of(job, spec)
    ranks[1].kill()
    output = job.communicate(timeout=30)[0]
    assert job.returncode == 1
    assert "Rank 1 was ended by SIGKILL" in output
    assert "Traceback" not in output
    assert are_gone(ranks)


def test_a_hang_ends_with_each_ranks_stack(jobs, program):
    spec = jobs.spec(train=ENDLESS, launch={"timeout_minutes": 0.12})
    job = program("zerolora", "train", jobs.file(spec), "--nproc", 2)
    ranks = ranks_of(job, spec)
    metrics = Path(spec["output_dir"], "metrics.jsonl")
    pipe = metrics.with_name("pipe")
    os.mkfifo(pipe)
    pipe.replace(metrics)  # rank 0 now waits for a reader, as it would for a dead file server
    output = job.communicate(timeout=60)[0]
    assert job.returncode == 1
    assert all(f"Rank {rank} has made no progress" in output for rank in (0, 1))
    assert "append_metrics" in output
    assert "append_metrics" in Path(spec["output_dir"], "logs", "rank-0.log").read_text()
    assert are_gone(ranks)


@pytest.mark.parametrize(
    ("fault", "method", "saved"),
    [
        ("signalled_while_tokenising", "lora", []),
        ("signalled_while_scoring_step_2", "lora", ["step-2"]),
        ("signalled_while_exporting", "full", ["step-3"]),
    ],
)
def test_a_stop_is_honoured_outside_the_steps_too(jobs, fault, method, saved):
    held_out = {"path": jobs.data(tiny.make_rows(150, seed=1)), "name": "x"}
    spec = jobs.spec(method={"type": method}, data={"eval": held_out}, evaluate={"every_steps": 2})
    with pytest.raises(Stopped):
        jobs.run(spec, 2, fault)
    run = Path(spec["output_dir"])
    assert [path.name for path in run.glob("checkpoints/*")] == saved
    assert not [*run.glob("*model*"), *run.glob("adapter")]
    assert "scoring" not in fault or "eval/x/loss" not in oracle.metrics(run)[1]

    unbroken = jobs.run(jobs.elsewhere(spec), 2)
    oracle.assert_same_result(jobs.run(spec, 2), unbroken)
    assert [m.get("eval/x/loss") for m in oracle.metrics(run)] == [
        m.get("eval/x/loss") for m in oracle.metrics(unbroken)
    ]


def test_tokenising_may_outlast_the_timeout(jobs):
    assert len(oracle.metrics(jobs.run(jobs.spec(launch={"timeout_minutes": 0.05}), 2, "slow_tokenising"))) == 3


def test_a_failed_save_ends_all_ranks_and_leaves_the_checkpoint_before_it(jobs):
    spec = jobs.spec(train={"epochs": 2}, checkpoint={"every_steps": 2, "keep": 1})
    with pytest.raises(JobError, match="step-4 could not be saved") as failure:
        jobs.run(spec, 2, "writes_fail_after_step_3")
    assert failure.value.exit_code == 1
    assert [path.name for path in Path(spec["output_dir"], "checkpoints").iterdir()] == ["step-2"]
    oracle.assert_same_result(jobs.run(spec, 2), jobs.run(jobs.elsewhere(spec), 2))


@pytest.mark.parametrize("stage", [0, 2])
def test_the_budget_shrinks_when_the_heaviest_pass_runs_out_of_memory(jobs, stage):
    spec = jobs.spec(stage=stage, rows=tiny.make_rows(16), train={"batch_size": 16, "fused": False})
    run = jobs.run(spec, 2, "short_of_memory")
    assert json.loads((run / "plan.json").read_text())["micro_batch_tokens"] <= 60
    oracle.assert_same_result(run, jobs.run(jobs.elsewhere(spec)), 1e-5)
    with pytest.raises(JobError, match=r"Out of memory on .*line 1 alone"):
        jobs.run(jobs.spec(rows=[{"prompt": "a", "completion": " cat" * 80}]), 2, "short_of_memory")


def test_two_jobs_share_a_host_and_a_busy_port_is_an_error(jobs, program):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        taken.listen()
        port = taken.getsockname()[1]
        both = [
            program("zerolora", "train", jobs.file(jobs.spec()), "--nproc", 2, env={"MASTER_PORT": str(port)})
            for _ in range(2)
        ]
        assert [job.wait() for job in both] == [0, 0]
        with pytest.raises(InputError, match=rf"launch\.port: port {port}"):
            train(jobs.spec(launch={"port": port}), nproc=2)
