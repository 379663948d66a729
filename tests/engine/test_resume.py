"""A run that is stopped and started again equals an unbroken one."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest

from launcher import InputError, Stopped
from launcher.reports.run_folder import RunFolder
from tests.support import faults, oracle, tiny


def stopped(jobs, spec, ranks=1):
    with pytest.raises(Stopped, match="SIGTERM after step 3"):
        jobs.run(spec, ranks, fault="signalled_after_3")
    return Path(spec["output_dir"])


def curve(run):
    return [{key: value for key, value in line.items() if not key.startswith("perf/")} for line in oracle.metrics(run)]


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize("step", [4, 6], ids=["inside epoch 2", "at its end"])
def test_a_resumed_run_equals_an_unbroken_one_with_shuffle_and_dropout(jobs, step):
    spec = jobs.spec(
        data={"eval": jobs.data(tiny.make_rows(3, seed=1))},
        method={"dropout": 0.1},
        schedule={"type": "cosine", "warmup": 2},
        train={"epochs": 3, "shuffle": True},
    )
    unbroken = jobs.run(jobs.elsewhere(spec))
    with faults.signalled_after(step), pytest.raises(Stopped):
        jobs.run(spec)
    run = jobs.run(spec)
    assert curve(run) == curve(unbroken)
    oracle.assert_same_result(run, unbroken)
    reports = [json.loads((folder / "run_report.json").read_text()) for folder in (run, unbroken)]
    assert all(reports[0][key] == reports[1][key] for key in ("eval", "eval_before", "samples_seen", "steps"))


@pytest.mark.parametrize("method", [{"modules_to_save": "norm"}, {"type": "full"}], ids=["lora", "full"])
@pytest.mark.parametrize(
    ("before", "after"),
    [((0, 1), (3, 2)), ((1, 2), (2, 3)), ((2, 2), (0, 1)), ((3, 2), (1, 1)), ((3, 2), (3, 3))],
    ids=str,
)
def test_a_checkpoint_resumes_on_another_stage_and_rank_count(jobs, method, before, after):
    spec = jobs.spec("llama_tied", method=method, optimizer={"weight_decay": 0.1}, train={"epochs": 2, "shuffle": True})
    unbroken = jobs.run(jobs.elsewhere(spec))
    stopped(jobs, jobs.changed(spec, stage=before[0]), before[1])
    run = jobs.run(jobs.changed(spec, stage=after[0]), after[1])
    oracle.assert_curve(run, [(m["train/loss"], m["train/grad_norm"]) for m in oracle.metrics(unbroken)], 1e-5)
    oracle.assert_same_result(run, unbroken, 1e-5)


def test_offloaded_state_is_saved_and_restored(jobs):
    spec = jobs.spec(train={"epochs": 2})
    unbroken = jobs.run(jobs.elsewhere(spec))
    for before, after in [((2, "optimizer"), (3, "all")), ((3, "all"), (1, "optimizer"))]:
        own = jobs.elsewhere(spec)
        stopped(jobs, jobs.changed(own, zero={"stage": before[0], "offload": before[1]}), 2)
        oracle.assert_same_result(
            jobs.run(jobs.changed(own, zero={"stage": after[0], "offload": after[1]}), 2), unbroken, 1e-5
        )


def test_a_run_killed_with_sigkill_ends_with_the_weights_of_an_unbroken_one(jobs, program):
    spec = jobs.spec(train={"max_steps": 150, "shuffle": True}, checkpoint={"every_steps": 7})
    run, worker = Path(spec["output_dir"]), program("zerolora", "train", jobs.file(spec))
    while not RunFolder(run).checkpoint_folders():
        assert worker.poll() is None, worker.stdout.read()
        time.sleep(0.01)
    worker.kill()
    assert worker.wait() == -signal.SIGKILL
    assert not (run / "adapter").exists()
    jobs.run(spec)
    assert "Resuming from" in (run / "logs" / "rank-0.log").read_text()
    unbroken = jobs.run(jobs.elsewhere(spec))
    assert curve(run) == curve(unbroken)
    oracle.assert_same_result(run, unbroken)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"every_steps": 2, "keep": "all"}, [2, 4, 6, 7]),
        ({"every_epochs": 1, "keep": "all"}, [3, 6, 7]),
        ({"every_minutes": 1e-9, "keep": 3}, [5, 6, 7]),
        ({}, [7]),
    ],
)
def test_checkpoints_by_steps_epochs_and_minutes(jobs, settings, expected):
    assert saved_steps(jobs.run(jobs.spec(train={"max_steps": 7}, checkpoint=settings), 2)) == expected


def test_a_checkpoint_is_safetensors_from_each_rank_without_frozen_weights(jobs):
    folder = jobs.run(jobs.spec(stage=2), 2) / "checkpoints" / "step-3"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert sorted(path.name for path in folder.iterdir()) == [
        "manifest.json",
        "rank-0-0.safetensors",
        "rank-1-0.safetensors",
    ]
    assert manifest["format"] == 1
    assert all("lora_" in key for entry in manifest["files"].values() for key in entry["tensors"])


def cut_short(folder):
    shard = next(folder.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-5])


@pytest.mark.parametrize("damage", [cut_short, lambda folder: (folder / "manifest.json").write_text('{"form')])
def test_resume_takes_the_newest_whole_checkpoint_and_never_restarts_quietly(jobs, damage):
    spec = jobs.spec(train={"epochs": 2}, checkpoint={"every_steps": 1})
    run = stopped(jobs, spec)
    damage(run / "checkpoints" / "step-3")
    broken = jobs.elsewhere(spec)
    shutil.copytree(run, broken["output_dir"])
    damage(Path(broken["output_dir"], "checkpoints", "step-2"))
    with pytest.raises(InputError, match=r"(?s)No checkpoint is whole.*--restart"):
        jobs.run(broken)

    unbroken = jobs.run(jobs.elsewhere(spec))
    assert curve(jobs.run(spec)) == curve(unbroken)
    oracle.assert_same_result(run, unbroken)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"optimizer": {"lr": 0.5}}, "optimizer.lr"),
        ({"method": {"r": 2}}, "method.r"),
        ({"train": {"seed": 1}}, "train.seed"),
        ({"train": {"precision": "bf16"}}, "train.precision"),
        ({"train": {"epochs": 1}}, "train.epochs"),
        ({"data": {"max_length": 400}}, "data.max_length"),
    ],
)
def test_another_job_is_refused_by_the_fields_name(jobs, change, field):
    spec = jobs.spec(train={"epochs": 2})
    before = snapshot(stopped(jobs, spec))
    with pytest.raises(InputError, match=rf"(?s){field}.*--restart"):
        jobs.run(jobs.changed(spec, **change))
    assert snapshot(Path(spec["output_dir"])) == before


def test_changed_data_or_weights_are_refused(jobs, tmp_path):
    spec = jobs.spec(tiny.save_model(tmp_path / "base", "llama"), train={"epochs": 2})
    stopped(jobs, spec)
    data = Path(spec["data"]["train"])
    data.write_text(data.read_text().replace("cat", "dog"))
    with pytest.raises(InputError, match=r"data\.train"):
        jobs.run(spec)
    tiny.save_model(tmp_path / "base", "llama", initializer_range=0.1)
    with pytest.raises(InputError, match=r"model\.name"):
        jobs.run(spec)


def test_a_finished_run_is_left_alone_unless_it_grew(jobs):
    spec = jobs.spec()
    before = snapshot(run := jobs.run(spec))
    assert snapshot(jobs.run(spec)) == before

    longer = jobs.changed(spec, train={"epochs": 2})
    with faults.signalled_after(4), pytest.raises(Stopped):
        jobs.run(longer)
    assert snapshot(run / "adapter").items() <= before.items()
    oracle.assert_same_result(jobs.run(longer), jobs.run(jobs.elsewhere(longer)))
    assert [line["step"] for line in oracle.metrics(run)] == [1, 2, 3, 4, 5, 6]


def test_a_run_that_died_before_its_export_finishes_without_another_step(jobs):
    spec = jobs.spec(data={"eval": jobs.data(tiny.make_rows(3))})
    unbroken, run = jobs.run(jobs.elsewhere(spec)), jobs.run(spec)
    shutil.rmtree(run / "adapter")
    (run / "run_report.json").unlink()
    oracle.assert_same_result(jobs.run(spec), unbroken)
    assert curve(run) == curve(unbroken)
    assert len({json.dumps(json.loads((r / "run_report.json").read_text())["eval"]) for r in (run, unbroken)}) == 1


def test_restart_moves_the_earlier_run_aside(jobs, zerolora):
    spec = jobs.spec()
    run = jobs.run(spec)
    weights = (run / "adapter" / "adapter_model.safetensors").read_bytes()
    assert zerolora("train", jobs.file(spec), "--dev", "--restart", "--set", "optimizer.lr=0.1").returncode == 0
    assert Path(f"{run}.old-1", "adapter", "adapter_model.safetensors").read_bytes() == weights
    assert oracle.metrics(run)[0]["train/lr"] == 0.1


def test_a_folder_that_another_job_is_using_is_refused(jobs, monkeypatch):
    monkeypatch.setattr("launcher.reports.run_folder.LOCK_WAIT_SECONDS", 0)
    spec = jobs.spec()
    with RunFolder(spec["output_dir"]).claimed(), pytest.raises(InputError, match="another job is using"):
        jobs.run(spec)
    assert not Path(spec["output_dir"], "spec.json").exists()


def test_a_length_that_was_raised_by_mistake_can_be_taken_back(jobs):
    spec = jobs.spec()
    run = jobs.run(spec)
    with faults.after_step(4, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        jobs.run(jobs.changed(spec, train={"epochs": 100}))
    assert json.loads((jobs.run(spec) / "spec.json").read_text())["train"]["epochs"] == 1
    assert len(oracle.metrics(jobs.run(jobs.changed(spec, train={"epochs": 2})))) == 6
    assert saved_steps(run) == [3, 6]


def test_restart_never_moves_the_jobs_own_input(jobs, zerolora):
    run = jobs.run(spec := jobs.spec())
    result = zerolora("train", jobs.file(spec), "--restart", "--set", f"method.init_from={run / 'adapter'}")
    assert (result.returncode, (run / "adapter").exists()) == (2, True)
    assert "method.init_from" in result.stderr


@pytest.mark.parametrize(("stage", "ranks"), [(0, 1), (3, 2)])
def test_the_best_checkpoint_survives_a_resume_and_is_the_result(jobs, stage, ranks):
    # The held-out answers start as the trained ones do, and then part, so their loss falls and rises again.
    rows, held_out = ([{"prompt": "a:", "completion": f" the cat {end}"}] for end in ("sat", "ran"))
    spec = jobs.spec(
        rows=rows,
        stage=stage,
        data={"eval": {"path": jobs.data(held_out), "name": "x"}},
        optimizer={"lr": 1e-2},
        train={"max_steps": 30},
        evaluate={"every_steps": 2, "best": "loss"},
        checkpoint={"keep": 1},
    )
    with pytest.raises(Stopped):
        jobs.run(spec, ranks, fault="signalled_after_25")
    run = jobs.run(spec, ranks)
    loss, best = min((m["eval/x/loss"], m["step"]) for m in oracle.metrics(run) if "eval/x/loss" in m)
    assert best < 25
    assert saved_steps(run) == [best, 30]
    report = json.loads((run / "run_report.json").read_text())
    assert (report["result_step"], report["eval"]["x"]["loss"]) == (best, loss)
    oracle.assert_same_result(
        run, jobs.run(jobs.elsewhere(spec, train={"max_steps": best}, evaluate={"best": None}), ranks)
    )
    assert saved_steps(jobs.run(jobs.changed(spec, train={"max_steps": 31}, evaluate={"best": None}), ranks)) == [
        best,
        31,
    ]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_checkpoint_from_before_the_first_update_resumes(jobs, stage):
    spec = jobs.spec(stage=stage, train={"packing": "padded"})
    unbroken = jobs.run(jobs.elsewhere(spec), fault="overflow_in_step_1")
    with faults.signalled_after(1), pytest.raises(Stopped):
        jobs.run(spec, fault="overflow_in_step_1")
    oracle.assert_same_result(jobs.run(spec), unbroken, 1e-7)
