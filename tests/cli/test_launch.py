"""Every way of starting a job runs the same loop."""

import json
import subprocess
from pathlib import Path

import pytest

import launcher
from launcher.spawn.environment import free_port
from tests.support import oracle, tiny


@pytest.fixture
def spec(jobs):
    return jobs.spec(data={"eval": [{"path": jobs.data(tiny.make_rows(7, seed=1)), "name": "held-out"}]})


@pytest.mark.parametrize("way", ["deepspeed", "zerolora"])
def test_two_ranks_from_a_launcher_match_one_in_this_process(jobs, spec, program, way):
    commands = {
        "deepspeed": ["--num_gpus", 2, "--master_port", free_port(), "launcher/run.py", "--spec", jobs.file(spec)],
        "zerolora": ["train", jobs.file(spec), "--nproc", 2],
    }
    job = program(way, *commands[way], "--set", "log_level=debug")
    output = job.communicate()[0]
    assert job.returncode == 0, output
    assert "tokens/s" in output
    assert "left" in output
    run, expected = Path(spec["output_dir"]), launcher.train(launcher.JobSpec(**jobs.elsewhere(spec)))
    oracle.assert_same_result(run, expected.path, 1e-6)
    report = json.loads((run / "run_report.json").read_text())
    assert report["ranks"] == 2
    assert report["eval"]["held-out"] == pytest.approx(expected["eval"]["held-out"], rel=1e-5)
    assert all("rank_samples_per_second" in (run / "logs" / f"rank-{rank}.log").read_text() for rank in (0, 1))


def test_spawned_ranks_raise_their_error_in_the_caller(jobs):
    with pytest.raises(launcher.InputError, match=r"method\.targets"):
        launcher.train(jobs.spec(method={"targets": "none"}), nproc=2)


def test_the_run_folder(jobs, spec):
    run = jobs.run(jobs.changed(spec, log_level="warning", evaluate={"every_steps": 2}))
    lines, report = oracle.metrics(run), json.loads((run / "run_report.json").read_text())
    assert [(m["step"], m["train/samples_seen"], "eval/held-out/loss" in m) for m in lines] == [
        (1, 4, False),
        (2, 8, True),
        (3, 9, True),
    ]
    assert lines[0]["perf/world_samples_per_second"] == pytest.approx(4 / lines[0]["perf/step_seconds"])
    assert report["eval"]["held-out"]["loss"] == lines[-1]["eval/held-out/loss"]
    model = oracle.peft_model(spec["model"]["name"], run / "adapter", trainable=True)
    assert (report["trainable_parameters"], report["total_parameters"]) == model.get_nb_trainable_parameters()
    assert (run / "logs" / "rank-0.log").read_text() == ""
    assert launcher.JobSpec(**json.loads((run / "spec.json").read_text())).train.precision == "fp32"


def test_validate_imports_no_torch(jobs, program):
    check = program(
        "python", "-X", "importtime", "-m", "launcher", "validate", jobs.file(jobs.spec()), stderr=subprocess.PIPE
    )
    output, imports = check.communicate()
    assert "is valid" in output
    assert not any(name in imports for name in ("torch", "transformers", "numpy"))
