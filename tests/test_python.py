import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from datasets import Dataset

import launcher
from launcher import InputError, Stopped
from launcher.spec import load_spec
from launcher.spec.schema import json_schema
from tests.support import manual, oracle, own_code, tiny
from tests.support.pool import ROOT

EXAMPLE = next(text for _, text, file in manual.blocks(ROOT / "docs" / "python.md") if file == "mine.py")
SCRIPT = """
import json, sys

class Ending(launcher.Hook):
    def __init__(self, step):
        self.step = step

    def after_step(self, progress, engine):
        progress.metrics["own/ranks"] = engine.ranks.count
        if progress.step == self.step and engine.ranks.rank == engine.ranks.count - 1:
            progress.ended_early = True

if __name__ == "__main__":
    launcher.train(sys.argv[1], nproc=int(sys.argv[2]), hooks=[Ending(2)])
"""


@pytest.fixture(autouse=True)
def _own_code(tmp_path):
    with own_code.forgotten_afterwards(tmp_path):
        yield


def own_spec(jobs, **sections):
    data = {part: {"path": jobs.data(tiny.make_rows(9, part)), "format": "shouted"} for part in ("train", "eval")}
    evaluate = {"metrics": "length_gap", "max_new_tokens": 3}
    return jobs.changed(jobs.spec(data=data, method={"type": "norms", "every": 2}, evaluate=evaluate), **sections)


def test_a_dataset_trains_as_its_file_does_and_resumes_however_it_was_made(jobs, zerolora):
    rows, spec = tiny.make_rows(9), jobs.spec()
    expected = jobs.run(spec)
    data = {"train": Dataset.from_list(rows), "eval": {"path": Dataset.from_list(rows[:2]), "name": "two"}}
    spec = jobs.elsewhere(spec, data=data)
    launcher.train(jobs.changed(spec, train={"max_steps": 1}), nproc=1)
    again = Dataset.from_list([rows[0], *rows[::-1]]).select(range(9, 0, -1)).with_format("torch")
    run = launcher.train(launcher.JobSpec(**jobs.changed(spec, data={"train": again})), nproc=1)
    oracle.assert_same_result(run.path, expected)
    assert json.loads(zerolora("eval", run.path, "--json").stdout)["two"] == pytest.approx(run["eval"]["two"], rel=1e-4)
    with pytest.raises(InputError, match=r"data\.train"):
        launcher.train(jobs.changed(spec, data={"train": again.select(range(8))}), nproc=1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows.train_test_split(1), r'data\.train: holds the splits train, test.*\["train"\]'),
        (lambda rows: rows.to_iterable_dataset(), "is a stream"),
        (lambda rows: rows.with_transform(dict), r"dataset\.map"),
        (lambda rows: rows.with_format(columns=["prompt"]), "match no format"),
        (lambda rows: rows.select([]), "it is empty"),
    ],
)
def test_datasets_that_cannot_be_trained_on_as_they_look(jobs, change, cause):
    with pytest.raises(InputError, match=cause):
        launcher.train(jobs.spec(data={"train": change(Dataset.from_list(tiny.make_rows(3)))}), nproc=1)


class Summing(launcher.Hook):
    def __init__(self, stop_file=None):
        self.total, self.stop_file = torch.zeros(()), stop_file

    def after_step(self, progress, engine):
        self.total = self.total + progress.step
        progress.metrics["own/total"] = float(self.total)
        progress.ended_early = progress.step == 2
        if self.stop_file:
            self.stop_file.touch()

    def state(self):
        return launcher.State(tensors={"total": self.total})

    def restore(self, state):
        self.total = state.tensors["total"]


def test_a_hook_logs_keeps_its_state_and_ends_the_run_with_the_scores_of_that_step(jobs):
    spec = jobs.spec(data={"eval": jobs.data(tiny.make_rows(2, 1))})
    expected = launcher.train(jobs.elsewhere(spec, train={"max_steps": 2}), nproc=1)
    with pytest.raises(Stopped):
        launcher.train(spec, nproc=1, hooks=[Summing(Path(spec["output_dir"], "STOP"))])
    for _ in range(2):  # the second time, as after a kill between the last checkpoint and the result
        run = launcher.train(spec, nproc=1, hooks=[Summing()])
        assert [line["own/total"] for line in oracle.metrics(run.path)] == [1, 3]
        assert (run["steps_left_out"], run["eval"]) == (1, expected["eval"])
        (run.path / "run_report.json").unlink()


def test_a_script_brings_its_own_code_to_spawned_ranks(jobs, program, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(EXAMPLE + SCRIPT)
    two = own_spec(jobs)
    process = program("python", script, jobs.file(two), 2, env={"PYTHONPATH": str(ROOT)}, cwd=tmp_path)
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    monkeypatch.setattr(sys, "argv", ["", jobs.file(one := jobs.elsewhere(two)), "1"])
    runpy.run_path(str(script), run_name="__main__")
    ours, alone = (oracle.metrics(Path(spec["output_dir"])) for spec in (two, one))
    assert [line["own/ranks"] for line in ours] == [2, 2]
    for key in ("train/loss", "train/grad_norm", "eval/rows-1/loss", "eval/rows-1/length_gap"):
        assert ours[-1][key] == pytest.approx(alone[-1][key], rel=1e-4)


def test_a_run_with_own_code_resumes_and_opens_only_where_that_code_is_named(jobs, zerolora, tmp_path, monkeypatch):
    (plugin := tmp_path / "mine.py").write_text(EXAMPLE)
    spec = own_spec(jobs, evaluate={"every_steps": 1, "best": "length_gap"})
    run = Path(spec["output_dir"])
    with own_code.forgotten_afterwards(tmp_path):
        monkeypatch.setenv("ZEROLORA_PLUGINS", str(plugin))
        assert all(name in json.dumps(json_schema()) for name in ("norms", "shouted", "length_gap"))
        launcher.train(jobs.changed(spec, train={"max_steps": 2}), nproc=1)
        report = launcher.train(spec, nproc=1)
        gaps = [line["eval/rows-1/length_gap"] for line in oracle.metrics(run)]
        assert (len(gaps), report["result_step"], report["trainable_parameters"]) == (3, gaps.index(min(gaps)) + 1, 32)
        for line in map(json.loads, (run / "predictions" / "step-3.jsonl").read_text().splitlines()):
            assert line["references"][0].isupper()
            assert line["length_gap"] == abs(len(line["prediction"]) - len(line["references"][0]))
        assert zerolora("export", run, "--format", "merged", "--to", tmp_path / "merged").returncode == 0
        answers = [launcher.load(one).log_prob("the cat:", " SAT") for one in (run, tmp_path / "merged")]
        assert answers[0] == pytest.approx(answers[1], rel=1e-5)
    monkeypatch.chdir(tmp_path)
    for command in (["generate", run, "--prompt", "a"], ["eval", run], ["train", run / "spec.json"]):
        result = zerolora(*command)
        assert result.returncode == 2 and '"norms" is not a method' in result.stderr
        assert "ZEROLORA_PLUGINS" in result.stderr and "mine" not in sys.modules


@pytest.mark.parametrize("in_file", [True, False])
def test_a_changed_format_is_tokenised_again(jobs, zerolora, tmp_path, monkeypatch, in_file):
    file = jobs.file(own_spec(jobs))
    for change, expected in (("upper()", str.isupper), ("title() * 1", str.istitle)):
        with own_code.forgotten_afterwards(tmp_path):
            if in_file:
                (tmp_path / "mine.py").write_text(EXAMPLE.replace("upper()", change))
                monkeypatch.setenv("ZEROLORA_PLUGINS", str(tmp_path / "mine.py"))
            else:
                exec(EXAMPLE.replace("upper()", change), {"__name__": "__main__"})
            assert expected(zerolora("preview", file).stdout.partition("[[")[2].partition("</s>")[0])


def test_a_method_with_modules_of_its_own_gets_their_true_gradient(jobs, zerolora, tmp_path):
    class GainSpec(launcher.MethodBase):
        default_lr = 1e-2
        type: str = "gain"

    @launcher.register_method
    class Gain(launcher.Method):
        spec: GainSpec

        def insert(self, family, setup):
            for name in (block.ffn_output for block in family.blocks(with_ffn=True)):
                family.part(name).gain = torch.nn.Parameter(torch.zeros(family.width))
                family.part(name).register_forward_hook(lambda layer, _, output: output * (1 + layer.gain))

    spec = jobs.spec(method={"type": "gain"}, train={"max_steps": 2})
    run = jobs.run(spec)
    stock = jobs.run(jobs.elsewhere(spec, train={"fused": False, "packing": "single"}))
    norms = [[line["train/grad_norm"] for line in oracle.metrics(one)] for one in (run, stock)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and min(norms[0]) > 0
    assert "cannot express" in zerolora("export", run, "--format", "merged", "--to", tmp_path / "merged").stderr


def test_code_that_ranks_could_not_get_is_refused_before_any_starts(jobs, tmp_path, monkeypatch):
    spec, cell = jobs.spec(), {"__name__": "__main__", "launcher": launcher}
    exec("class InNotebook(launcher.Hook): pass", cell)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"InNotebook.*%%writefile"):
        patch.delattr(sys.modules["__main__"], "__file__")
        launcher.train(spec, nproc=2, hooks=[cell["InNotebook"]()])
    with pytest.raises(InputError, match="its total is not JSON"):
        launcher.train(spec, nproc=2, hooks=[Summing()])
    with pytest.raises(InputError, match="not an instance"):
        launcher.train(spec, hooks=Summing)
    (tmp_path / "eager.py").write_text("import launcher\nlauncher.train('job.json')")
    for named, cause in ((tmp_path / "eager.py", "__main__"), ("gone.py", "does not exist"), ("gone", "No module")):
        monkeypatch.setenv("ZEROLORA_PLUGINS", str(named))
        with pytest.raises(InputError, match=cause):
            load_spec(spec, ["method=mine"])
    assert not Path(spec["output_dir"]).exists()


def test_registrations_that_would_clash_or_fail_later():
    names = {"rouge_l": "built-in", "My/Score": "lower-case", len: "needs the name", "f1_for_tools": "one group"}
    for name, cause in names.items():
        with pytest.raises(InputError, match=cause):
            launcher.register_metric(name)(len)
    for change, cause in ((('"norms"', '"lora"'), "built-in"), (("default_lr = 1e-3", ""), "default_lr")):
        with pytest.raises(InputError, match=cause):
            exec(EXAMPLE.replace(*change), {"__name__": "__main__"})
    with pytest.raises(InputError, match="columns"):
        launcher.register_format(launcher.Format)


class OwnScore(launcher.Hook):
    def __init__(self, last, seen):
        self.last, self.seen = last, seen

    def after_step(self, progress, engine):
        progress.metrics |= {"eval/mine": 1.0, "eval/x/note": "text"}
        progress.ended_early = progress.step == self.last
        self.seen()


def test_a_hooks_own_scores_do_not_pass_for_the_results_and_no_hook_undoes_an_end(jobs, zerolora):
    spec = jobs.spec(data={"eval": {"path": jobs.data(tiny.make_rows(2, 1)), "name": "x"}})
    expected, codes = launcher.train(jobs.elsewhere(spec, train={"max_steps": 2}), nproc=1), []
    hooks = [OwnScore(last, lambda: codes.append(zerolora("status", spec["output_dir"]).returncode)) for last in (2, 9)]
    run = launcher.train(spec, nproc=1, hooks=hooks)
    assert (run["steps"], run["eval"], codes) == (2, expected["eval"], [0] * 4)
