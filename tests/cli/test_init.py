import json
from pathlib import Path

import jsonschema
import pytest

from launcher.cli.starter import recipes
from launcher.spec import load_spec
from launcher.spec.settings import read_settings
from tests.support import oracle, tiny
from tests.support.manual import tickets, write_table

SUPPORT = {"Customer Message": "instruction", "Agent Reply": "output", "System": "unused System"}


@pytest.fixture
def init(zerolora, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(rows, *options, model="llama", delimiter=","):
        table = write_table(tmp_path / "help desk.csv", rows, delimiter).name
        return zerolora("init", "--model", model_folder(model), "--data", table, *options)

    return run


def written():
    return json.loads(Path("job.json").read_text())


def test_a_help_desk_export_trains_on_its_messages_and_replies_alone(init, zerolora):
    rows = tickets(24)
    rows[3][6] = ""  # not answered yet
    result = init([["Tickets, January"], [], *rows], delimiter=";")
    assert result.returncode == 0, result.stderr
    assert '"Customer Message" as its instruction and "Agent Reply" as its output' in result.stdout
    assert "leaves out 1 of the rows" in result.stdout and 'line 6: "Agent Reply" is null' in result.stdout
    source = {"path": "help desk.csv", "format": "alpaca", "columns": SUPPORT}
    assert written()["data"] == {"train": [source], "on_invalid": "drop", "eval_fraction": 0.1}
    jsonschema.validate(written(), json.loads(Path(written()["$schema"]).read_text()))

    shown = zerolora("preview", "job.json").stdout
    assert rows[1][4] in shown and f"[[{rows[1][6]}</s>]]" in shown and "Linux" not in shown
    assert zerolora("train", "job.json").returncode == 0
    assert f"It takes {len(oracle.metrics(Path('runs/help-desk')))} steps" in result.stdout
    assert init(rows, "second.json").returncode == 0
    assert load_spec("second.json").output_dir.endswith("runs/help-desk-2")


def two(header, *cells):
    return [header, *([cell.format(n) for cell in cells] for n in range(4))]


ASKED, REPLY = "is the cat {} red?", "the cat {} is blue"


@pytest.mark.parametrize(
    ("rows", "options", "columns"),
    [
        (two(["Question", "Answer"], ASKED, REPLY), [], None),
        (two(["Frage", "Antwort"], ASKED, REPLY), [], {"Frage": "instruction", "Antwort": "output"}),
        (two(["text", "reply"], ASKED, REPLY), [], {"text": "instruction", "reply": "output"}),
        (two(["botResponse", "userQuery"], "no", ASKED), [], {"userQuery": "instruction", "botResponse": "output"}),
        (two(["Id", "Review", "Sentiment"], "{}", ASKED, "c{}"), [], {"Review": "text", "Sentiment": "label"}),
        (
            tickets(4),
            ["--prompt", "subject", "--prompt", "customer message"],
            SUPPORT | {"Subject": "instruction", "Customer Message": "input"},
        ),
        (tickets(4), ["--label", "Category"], {"Customer Message": "text", "Category": "label"}),
        (two([ASKED, REPLY], ASKED, REPLY), ['--set=data.train.0.columns=["input", "output"]'], ["input", "output"]),
    ],
)
def test_columns_are_found_or_named(init, rows, options, columns):
    result = init(rows, *options)
    assert result.returncode == 0, result.stderr
    assert written()["data"]["train"][0].get("columns") == columns


@pytest.mark.parametrize(
    ("format_", "row"),
    [
        ("chat", {"messages": [{"role": "user", "content": "we go"}, {"role": "assistant", "content": "far"}]}),
        ("preference", {"prompt": "we go", "chosen": " far", "rejected": " on"}),
        ("classification", {"premise": "we go", "hypothesis": "far", "label": 0}),
        ("tokens", {"input_ids": [0, 5, 6, 1]}),
        ("text", {"text": "the cat sat", "title": "a cat"}),
    ],
)
def test_data_in_a_format_is_left_as_it_is_and_trains(format_, row, init, zerolora):
    tiny.write_rows(Path("rows.jsonl"), [row, row | {"label": 1} if "label" in row else row])
    assert f"The format is {format_}." in init([], "--data", "rows.jsonl", "--set", "train.max_steps=1").stdout
    assert written()["data"] == {"train": [{"path": "rows.jsonl"}]}
    assert zerolora("train", "job.json").returncode == 0


@pytest.mark.parametrize(
    ("labels", "classes", "dropped"),
    [
        (["1", "0", "NaN", "1", "n/a", "0"], "2 classes are 0, 1.", 2),
        (["good", "bad", "#VALUE!", "none"], "3 classes are bad, good, none.", 1),
    ],
)
def test_a_mark_for_a_missing_label_is_no_class(init, zerolora, labels, classes, dropped):
    shown = init([["Review", "Sentiment"], *([ASKED.format(n), label] for n, label in enumerate(labels))]).stdout
    assert classes in shown and f"leaves out {dropped} of the rows" in shown
    command = ["preview", "job.json", "--set", "data.on_invalid=error"]
    assert f'line 4: the label "{labels[2]}" is not one of' in zerolora(*command).stderr
    listed = {"type": "classification", "labels": sorted({*labels})}
    assert zerolora(*command, "--set", f"objective={json.dumps(listed)}").returncode == 0


def test_labels_are_found_in_a_file_that_is_sorted_by_them(init):
    tiny.write_rows(Path("a.jsonl"), [{"Review": ASKED.format(n), "Class": int(n > 500)} for n in range(510)])
    assert "2 classes are 0, 1." in init([], "--data", "a.jsonl").stdout


def test_an_encoder_classifies(init):
    assert init(tickets(4), model="bert").returncode == 0
    assert written()["data"]["train"][0]["columns"] == {"Customer Message": "text", "Category": "label"}


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (two(["Message", "First Reply", "Last Reply"], ASKED, REPLY, REPLY), [], "First Reply, Last Reply all could"),
        (two(["a", "b", "c"], ASKED, REPLY, REPLY), [], "'a': 'is the cat 0 red?'"),
        (two([ASKED, REPLY], ASKED, REPLY), [], "no header"),
        (tickets(4), ["--answer", "Agent Replies"], 'Did you mean "agent reply"'),
        (tickets(4), ["--answer", "Subject", "--prompt", "Subject"], "a column of its own"),
        (tickets(4), ["--set", "data.max_length=4"], "data.overflow"),
        ([*tickets(1), *(row[:5] for row in tickets(3)[1:])], [], "3 rows that cannot be used"),
        (tickets(0), [], "no rows"),
        (tickets(4), ["--recipe", "demo"], "brings its own data"),
        (tickets(4), ["job.txt"], "job.json or job.yaml"),
        (tickets(4), ["help desk.csv"], "--data FILE"),
    ],
)
def test_doubt_or_bad_input_writes_nothing(init, rows, options, cause):
    result = init(rows, *options)
    assert result.returncode == 2 and cause in result.stderr
    assert [path.name for path in Path().iterdir()] == ["help desk.csv"]


def test_nothing_is_overwritten(init):
    for name in ("job.json", "zerolora.schema.json"):
        Path(name).write_text("mine")
    assert init(tickets(4)).returncode == 2
    assert "differs" in init(tickets(4), "other.json").stdout
    assert [Path(name).read_text() for name in ("job.json", "zerolora.schema.json")] == ["mine", "mine"]


def test_held_out_rows_and_overrides_reach_a_yaml_spec(init):
    tiny.write_rows(Path("dev.jsonl"), tiny.make_rows(2))
    assert init(tickets(24), "specs/a.yaml", "--eval", "dev.jsonl", "--set", "train.epochs=1").returncode == 0
    assert Path("specs/a.yaml").read_text().startswith("# yaml-language-server: $schema=./zerolora.schema.json\n")
    spec = load_spec("specs/a.yaml")
    assert (spec.data.eval_names, spec.train.epochs, spec.train.batch_size) == (["dev"], 1, 8)
    assert Path("specs/zerolora.schema.json").exists()


def test_each_recipe_is_copied_with_the_data_that_it_ships(zerolora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, file in recipes().items():
        result = zerolora("init", f"{name}.json", "--recipe", name)
        assert load_spec(f"{name}.json").method == load_spec(file).method
        assert ("Before it can run" in result.stdout) == bool(zerolora("validate", f"{name}.json").returncode)
    assert zerolora("validate", "demo.json").returncode == 0
    assert zerolora("init", "--recipe", "recipes/chat.json", "--model", "a/b").returncode == 0
    assert read_settings(Path("job.json"))["model"] == {"name": "a/b"}
    assert "gsm8k" in zerolora("init", "b.json").stderr
    assert 'Did you mean "gsm8k"' in zerolora("init", "b.json", "--recipe", "gsm").stderr


def test_what_excel_saves_by_default_is_refused_with_a_remedy_that_works(init, zerolora, model_folder):
    Path("a.xlsx").write_bytes(b"PK")
    Path("a.csv").write_text("Question;Answer\nis the café red?;the café is blue\n", encoding="cp1252")
    command = ["init", "--model", model_folder("llama"), "--data"]
    assert "CSV UTF-8" in zerolora(*command, "a.xlsx").stderr
    assert zerolora(*command, "a.csv", *zerolora(*command, "a.csv").stderr.rstrip(".\n").split()[-2:]).returncode == 0


def test_new_tickets_are_answered_under_the_columns_of_the_export(init, zerolora):
    rows = tickets(4)
    assert init(rows).returncode == zerolora("train", "job.json").returncode == 0
    command = ["generate", "runs/help-desk", "--max-new-tokens", 1, "--input"]

    def prompts(table):
        result = zerolora(*command, write_table(Path("new.csv"), table, ";"))
        assert result.returncode == 0, result.stderr
        return [json.loads(line)["prompt"] for line in result.stdout.splitlines()]

    unanswered = prompts([["Open tickets"], *([*row[:5], row[8]] for row in rows)])
    assert [(one["instruction"], "System" in one) for one in unanswered] == [(row[4], False) for row in rows[1:]]
    assert prompts([["instruction", "system"], ["we go", "far"]]) == [{"instruction": "we go", "system": "far"}]
