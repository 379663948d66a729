import json
import os
import shutil
import threading
from pathlib import Path

import pytest

import launcher
from launcher.reports.ranking import Sweep
from launcher.reports.run_folder import RunFolder
from launcher.spec.grid import expand_grid
from launcher.sweep import prepare_sweep
from tests.support import oracle, tiny
from tests.support.processes import steps_logged, wait_for


@pytest.fixture
def spec(jobs):
    # Rows that no other test has tokenised.
    rows = [row | {"prompt": f"sweep {row['prompt']}"} for row in tiny.make_rows(12)]
    return jobs.spec(rows=rows[:9], data={"eval": {"path": jobs.data(rows[9:]), "name": "x"}})


def test_a_sweep_stops_resumes_past_a_failure_and_ranks_what_single_runs_give(jobs, zerolora, spec):
    spec = jobs.changed(spec, train={"max_steps": 12})
    folder, tokens = Path(spec["output_dir"]), Path(os.environ["HF_HOME"], "zerolora", "tokens")
    command = ["sweep", jobs.file(spec), "--json", "--grid", "optimizer.lr=1e-5, 1e30, 1e-2"]
    cached, first = {*tokens.glob("*/")}, folder / "optimizer.lr=1e-05"

    def stop():
        wait_for((first / "run.json").exists)
        (first / "STOP").touch()

    threading.Thread(target=stop, daemon=True).start()
    stopped = zerolora(*command)
    assert stopped.returncode == 75
    assert [run["state"] for run in json.loads(stopped.stdout)["runs"]] == ["stopped", "not started", "not started"]
    assert steps_logged({"output_dir": first}) < 12

    jobs.run(jobs.changed(spec, optimizer={"lr": 1e-2}, output_dir=str(folder / "optimizer.lr=0.01")))
    result = zerolora(*command)
    assert "Run 2 of 2" in result.stderr
    best, worse, failed = json.loads(result.stdout)["runs"]
    assert result.returncode == 1
    assert len({*tokens.glob("*/")} - cached) == 2
    assert (failed["state"], failed["settings"], "not finite" in failed["cause"]) == (
        "failed",
        {"optimizer.lr": 1e30},
        True,
    )
    assert best["score"] < worse["score"]
    for run in (best, worse):
        alone = jobs.run(jobs.elsewhere(spec, optimizer={"lr": run["settings"]["optimizer.lr"]}))
        assert run["score"] == pytest.approx(oracle.metrics(alone)[-1]["eval/x/loss"])
    assert 'id="ranking"' in (folder / "report.html").read_text()
    assert f"The best is {folder / best['name']}" in zerolora("status", folder).stdout

    # Finished runs are not started again, unless they are no longer what is asked for.
    command[-1] = "optimizer.lr=0.00001,0.01"
    again = zerolora(*command, "--by", "x/token-accuracy")
    scores = [run["score"] for run in json.loads(again.stdout)["runs"]]
    assert (again.returncode, "Run 1" in again.stderr, scores) == (0, False, sorted(scores, reverse=True))
    for change, cause in [("train.seed=1", "train.seed was 0"), ("data.eval.0.limit=1", "data.eval or evaluate")]:
        refused = zerolora(*command, "--set", change)
        assert (refused.returncode, cause in refused.stderr) == (2, True)
    _, cells = expand_grid(Path(command[1]), ["train.seed=1"], command[-1:])
    assert len(prepare_sweep(folder, cells, None, on_slurm=False, restart=True)[1]) == 2
    assert (folder / "optimizer.lr=0.01.old-1" / "adapter").is_dir()


def test_each_combination_gets_a_folder_of_its_own(jobs, spec):
    grid = ["method.budget=1,2.5", 'method="ia3",{"type": "lora", "targets": ["q", "v"]}', "model.name=a/b,a-b,../b,"]
    folder, cells = expand_grid(Path(jobs.file(spec)), [], grid)
    assert len({cell.spec.output_dir for cell in cells}) == 12
    assert {Path(cell.spec.output_dir).parent for cell in cells} == {folder}
    assert cells[1].name == "method=ia3,method.budget=1,model.name=a-b"
    assert (cells[-1].spec.method.budget, cells[-1].spec.method.targets) == (2.5, ["q", "v"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--grid", "optimizer.lr"], "values between commas"),
        (["--grid", "optimizer.rate=1,2"], "With optimizer.rate=1"),
        (["--grid", "method.type=[lora,ia3]"], "no brackets"),
        (["--grid", "method.type=lora,LoRA"], "same job"),
        (["--grid", "train.seed=1", "--grid", "train.seed=2"], "twice"),
        (["--grid", f"train.seed={','.join(map(str, range(1001)))}"], "1,001 runs"),
        (["--grid", "train.seed=1,2", "--set", "output_dir=runs/{train.seed}"], "sweep's folder"),
        (["--grid", "train.seed=1,2", "--set", "data.eval=[]"], "data.eval_fraction"),
        (["--grid", "train.seed=1,2", "--by", "los"], '--by los: "los" is not a metric'),
        (["--grid", "train.seed=1,2", "--by", "y/loss"], 'no source "y"'),
        (["--grid", "train.seed=1,2", "--by", "rougeL"], "evaluate.metrics"),
        (["--grid", "train.seed=1,2", "--by", "margin"], "--by: objective.type"),
        (["--grid", "data.max_length=400,2"], "With data.max_length=2"),
        (["--grid", "launch.slurm.nodes=1,2", "--submit"], "same resources"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sweep_is_refused_before_any_run(jobs, zerolora, spec, arguments, cause):
    result = zerolora("sweep", jobs.file(spec), *arguments)
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert not Path(spec["output_dir"]).exists()


def test_a_folder_that_holds_something_else_is_left_alone(jobs, zerolora, spec):
    (folder := Path(spec["output_dir"])).mkdir()
    shutil.copy(jobs.file(spec), folder / "sweep.json")
    assert zerolora("sweep", folder / "sweep.json", "--grid", "train.seed=1,2").returncode == 2
    assert [json.loads(file.read_text()) for file in folder.iterdir()] == [spec]


def test_a_run_that_is_yet_to_be_made_longer_is_not_ranked_by_its_old_result(jobs, spec):
    def prepared(steps):
        folder, cells = expand_grid(Path(jobs.file(spec)), [f"train.max_steps={steps}"], ["train.seed=1,2"])
        return prepare_sweep(folder, cells, None, on_slurm=False, restart=False)

    for job in prepared(1)[1]:
        launcher.train(job, nproc=1)
    sweep, (first, _) = prepared(2)
    launcher.train(first, nproc=1)
    standings = [(one.state, one.step, one.steps, one.score is None) for one in Sweep.read(sweep.folder).ranked()]
    assert standings == [("finished", 2, 2, False), ("stopped", 1, 2, True)]


def test_a_run_that_is_under_way_is_not_submitted_again(jobs, spec):
    folder, cells = expand_grid(Path(jobs.file(spec)), ["train.max_steps=1"], ["train.seed=1,2"])
    first, second = prepare_sweep(folder, cells, None, on_slurm=True, restart=False)[1]
    (run := RunFolder(launcher.train(first, nproc=1).path)).report.unlink()
    with run.claimed():
        assert prepare_sweep(folder, cells, None, on_slurm=True, restart=False)[1] == [second]


def test_a_warning_about_the_data_comes_once_and_its_text_stays_text(jobs, zerolora, tmp_path):
    data = tiny.write_rows(tmp_path / "a\x1b[2J.jsonl", [*tiny.make_rows(4), {"prompt": "a", "\x1b[2J": "b"}])
    spec = jobs.spec(data={"train": data, "eval": jobs.data(tiny.make_rows(2, 1)), "on_invalid": "drop"})
    shown = zerolora("sweep", jobs.file(spec), "--grid", "method.budget=20,30,0.001").stderr
    refused = zerolora("preview", jobs.file(spec), "--set", "data.on_invalid=error").stderr
    assert (shown.count("dropped 1 rows"), "is missing" in refused, "\x1b" in shown + refused) == (1, True, False)
