"""Files as people save them give the examples of a clean one."""

import csv
import gzip
import io
import json
import os
import tempfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import InputError
from launcher.data import workers
from launcher.data.containers import base, json_rows
from launcher.data.readers import Reader, read_prompts
from launcher.spec.data import DataSpec
from tests.support import tiny
from tests.support.sources import prompter_for, read, texts

ROWS = [{"prompt": 'café\u2028a, "b"', "completion": "one\ntwo"}, {"prompt": "b;", "completion": "three"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
EXPECTED = ['<s>café\u2028a, "b"[one\ntwo</s>]', "<s>b;[three</s>]"]
GOOD = '{"prompt": "a", "completion": "b"}\n'


def table(rows=ROWS, header=("prompt", "completion"), **dialect):
    csv.writer(file := io.StringIO(), lineterminator="\n", **dialect).writerows([header, *map(dict.values, rows)])
    return file.getvalue()


def saved(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((gzip.compress if name.lower().endswith(".gz") else bytes)(content.encode()))
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.jsonl", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("a.jsonl", "\n \n" + "\n\n".join(LINES) + "\n\n"),
        ("A.JSONL", "\n".join(LINES)),
        ("a.JSONL.GZ", "\n".join(LINES)),
        ("lines.json", "\n".join(LINES)),
        ("array.jsonl", json.dumps(ROWS)),
        ("spread.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("my [v2] data.json", "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("a.jsonl", "\n".join(LINES).replace('"prompt"', '" Prompt "').replace('"completion"', '"COMPLETION"')),
        ("a.jsonl", "\n".join(LINES).replace('"prompt"', '"input"').replace('"completion"', '"output"')),
        ("a.jsonl", '{"prompt": "", "completion": null}\n{}\n'.join(line + "\n" for line in LINES)),
        ("a.json", json.dumps([row | {"unused": extra} for row, extra in zip(ROWS, ([1, {}], "x"), strict=True)])),
        ("a.csv", table()),
        ("a.csv.gz", table()),
        ("A.CSV", "\ufeff" + table().replace("\n", "\r\n").removesuffix("\r\n")),
        ("a.csv", table(delimiter=";")),
        ("a.csv", "sep=;\n" + table(delimiter=";")),
        ("a.csv", table(delimiter="\t")),
        ("a.tsv", table(delimiter="\t")),
        ("a.tsv", table(delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("a.tsv", table()),
        ("a.csv", table(header=(" PROMPT", "Completion "))),
        ("a.csv", "Support export, final\n,\n\n" + table() + ",\n , \n\n"),
        ("a.csv", 'The "Text";;\nMade on;Monday;\n' + table(delimiter=";")),
        ("a.csv", table([{"": n, **row} for n, row in enumerate(ROWS)], ("", "prompt", "completion"))),
        ("a.csv", table([{"": 0, **row, "m": "text"} for row in ROWS], ("", "prompt", "completion", "modality"))),
        ("a.csv", "Text,\n" + table()),
        ("a.csv", table(ROWS[:1]) + table(ROWS[1:])),
        ("a.csv", 'prompt, completion\n"café\u2028a, ""b""", "one\ntwo"\nb;, three'),
        ("a.csv", '"id", "prompt", "completion"\n1, "café\u2028a, ""b""", "one\ntwo"\n2, "b;", "three"'),
    ],
)
def test_variants_give_the_same_examples(tmp_path, name, content):
    assert texts(saved(tmp_path, name, content)) == EXPECTED


@given(
    st.lists(st.tuples(*[st.text('ab ,;\t|"\n', min_size=1).filter(str.strip)] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_cells_survive_a_csv_writer(cells, delimiter):
    with tempfile.TemporaryDirectory() as folder:
        path = saved(Path(folder), "a.csv", table([dict(enumerate(pair)) for pair in cells], delimiter=delimiter))
        assert texts(path) == [f"<s>{prompt}[{answer}</s>]" for prompt, answer in cells]


def test_a_table_of_one_column_needs_no_quotes_around_its_commas(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt\nwell, go\nfar\n")  # as Excel saves it where cells end in semicolons
    assert [row.text("prompt") for row in read_prompts(path, lambda row: row.has(["prompt"]), {})] == [
        "well, go",
        "far",
    ]


def test_one_column_keeps_its_quoted_lines_together_and_a_title_is_no_column(tmp_path):
    assert texts(saved(tmp_path, "a.csv", 'text\n"a, b; c\nd, e; f"\ng\nh; i')) == [
        f"<s>[{text}</s>]" for text in ("a, b; c\nd, e; f", "g", "h; i")
    ]
    with pytest.raises(InputError, match="it has 2 cells"):
        texts(saved(tmp_path, "b.csv", "Text\nFrage,Antwort\na,b\nc,d"))


def test_a_broken_quote_in_a_table_of_one_column_is_named_in_printable_text(tmp_path):
    with pytest.raises(InputError, match=r"line 3: a quoted cell is broken \(a line break expected after"):
        texts(saved(tmp_path, "a.csv", 'text\na\n"Hi" he said\nb'))


@pytest.mark.parametrize("name", ["a.txt", "a.TXT.gz"])
def test_each_line_of_a_text_file_is_a_prompt(tmp_path, name):
    assert read_prompts(saved(tmp_path, name, "\ufeffwell, go\r\n\r\nfar"), bool, {}) == ["well, go", "far"]


def test_a_template_strips_a_column_in_any_letter_case(tmp_path):
    template = {"prompt": "{Q}", "completion": "{A}", "strip": "a"}
    assert texts(saved(tmp_path, "a.csv", "q,a\ngo , far \n"), template=template) == ["<s>go [far</s>]"]


def test_a_tsv_file_without_quoting_keeps_its_quotes_and_its_rows(tmp_path):
    path = saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"open\ta\nshut"\tb\n"whole"\tc\n')
    assert texts(path) == ['<s>"open[a</s>]', '<s>shut"[b</s>]', '<s>"whole"[c</s>]']


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", "\n".join(LINES)), ("a.csv", table())])
def test_other_encodings_need_naming(tmp_path, name, content):
    (path := tmp_path / name).write_text(content, encoding="utf-16")
    with pytest.raises(InputError, match='"encoding"'):
        texts(path)
    assert texts(path, encoding="utf-16") == EXPECTED


def test_cells_are_trained_as_written(tmp_path):
    answers = ['"seven"', "42", "0", "2.5", "1.10", "1e3", "true", '"None"']
    (tmp_path / "a.jsonl").write_text("\n".join(f'{{"prompt": "n", "completion": {a}}}' for a in answers))
    assert texts(tmp_path / "a.jsonl") == ["<s>n[" + answer.strip('"') + "</s>]" for answer in answers]
    answers = ["None", "NA", "null", "007", "1.10", "2024-01-02", "TRUE"]
    path = saved(tmp_path, "a.csv", "prompt,completion\n" + "".join(f"n,{answer}\n" for answer in answers))
    assert texts(path) == [f"<s>n[{answer}</s>]" for answer in answers]
    numbers = pa.table({"prompt": ["n"] * 2, "completion": pa.array([42, 0.1], pa.float32())})
    pyarrow.parquet.write_table(numbers, tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == ["<s>n[42</s>]", "<s>n[0.1</s>]"]


def test_a_blank_cell_is_no_input_and_no_answer(tmp_path):
    path = saved(tmp_path, "a.csv", "instruction,input,output\nGo.,,far\n")
    assert texts(path) == texts(saved(tmp_path, "a.jsonl", '{"instruction": "Go.", "output": "far"}'))
    with pytest.raises(InputError, match='line 3: "output" is null or blank'):
        texts(saved(tmp_path, "b.csv", "instruction,input,output\nGo.,,far\nGo.,x,\n"))


def test_columns_renames_them_or_names_those_of_a_table_without_a_header(tmp_path):
    renamed = {"Q": "prompt", "a": "completion"}
    assert texts(saved(tmp_path, "a.csv", "Title\n" + table(header=("q", "A"))), columns=renamed) == EXPECTED
    for content in (table(delimiter=";").partition("\n")[2], table()):
        assert texts(saved(tmp_path, "b.csv", content), columns=["prompt", "completion"]) == EXPECTED
    with pytest.raises(InputError, match="the name in the file"):
        texts(tmp_path / "a.csv", columns={"prompt": "q"})
    with pytest.raises(InputError, match="without a header"):
        texts(saved(tmp_path, "c.csv", "x,y\nz,w\n"))


def test_where_reads_numbers_in_a_table(tmp_path):
    path = saved(tmp_path, "a.csv", "prompt;completion;reward\na;1;1\na;2;0\na;3;1,0\na;4;1.0\na;5;\na;6;0,5")
    assert texts(path, where={"reward": 1.0}) == [f"<s>a[{n}</s>]" for n in (1, 3, 4)]
    assert texts(path, where={"reward": [0, 0.5]}) == [f"<s>a[{n}</s>]" for n in (2, 6)]


def test_parquet_a_saved_data_set_a_glob_and_a_folder(tmp_path):
    whole = datasets.Dataset.from_list(ROWS)
    whole.to_parquet(tmp_path / "a.parquet")
    whole.save_to_disk(tmp_path / "saved", num_shards=2)
    for number, line in enumerate(LINES):
        saved(tmp_path, f"parts [1]/deep/{number}.jsonl", line)
    saved(tmp_path, "parts [1]/README.md", "About these rows")
    for name in ("a.parquet", "saved", "parts [1]", "parts [1]/**/*.jsonl"):
        assert texts(tmp_path / name) == EXPECTED
    assert read(tmp_path / "parts [1]")[1].origin.file.endswith("1.jsonl")


@pytest.mark.parametrize("kind", ["saved", "files", "hub"])
def test_each_part_of_the_data_takes_its_own_split(tmp_path, kind):
    splits = {name: [{"prompt": "a", "completion": name}] for name in ("train", "validation", "test")}
    if kind == "saved":
        datasets.DatasetDict({n: datasets.Dataset.from_list(rows) for n, rows in splits.items()}).save_to_disk(tmp_path)
    for name, rows in splits.items() if kind != "saved" else ():
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
    source = {"hub" if kind == "hub" else "path": str(tmp_path)}  # `datasets` opens a folder as it does a repository
    data = DataSpec.model_validate({"train": source, "eval": source, "test": source})
    found = [[row.text("completion") for row in Reader(one).rows()] for one in data.sources.values()]
    assert found == [["train"], ["validation"], ["test"]]
    with pytest.raises(InputError, match=r'lacks the split "other".*train'):
        Reader(data.train[0].model_copy(update={"split": "other"}))


def test_files_of_other_splits_are_never_mixed_in(tmp_path):
    for name in ("training", "license_plates", "eval_harness/train", "dev", "testing"):
        saved(tmp_path, f"{name}.jsonl", json.dumps({"prompt": "a", "completion": name}))
    for path in (tmp_path, tmp_path / "**/*.jsonl"):
        assert texts(path) == [f"<s>a[{name}</s>]" for name in ("eval_harness/train", "license_plates", "training")]
        assert texts(path, split="auto") == ["<s>a[dev</s>]"]


def test_a_hub_data_set_has_configurations(tmp_path):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in "ab")
    saved(tmp_path, "README.md", f"---\nconfigs:\n{configs}---\n")
    for name in "ab":
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"text": name}] * 2)
    source = DataSpec.model_validate({"train": {"hub": str(tmp_path), "config": "b", "split": "train[:1]"}}).train[0]
    assert [row.cells for row in Reader(source).rows()] == [{"text": "b"}]


def test_bad_rows_are_reported_together_or_dropped(tmp_path):
    content = '{"prompt"\n' + GOOD + '{"prompt": "a"}\n\n[1]\n' + GOOD + '{"prompt": "a"}'
    path = saved(tmp_path, "a.jsonl", content)
    with pytest.raises(InputError, match=r"(?s)4 rows.*line 1: not valid JSON.*line 3.*line 7.*line 5.*on_invalid"):
        texts(path)
    kept = read(path, on_invalid="drop")
    assert [example.origin.row for example in kept] == [2, 6]
    assert [error.origin.row for error in kept.parts[0].cached.rejected()] == [1, 3, 5, 7]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('prompt,completion\n"a\nb",c\n\na,b,c\n', "line 5: it has 3 cells"),
        ('prompt,completion\na,b\na,"b\na,b\n', "line 3: a quoted cell is broken"),
        ("prompt,completion,Prompt\na,b,c\n", 'two columns are called "prompt"'),
        ("prompt,completion\n", "empty"),
    ],
)
def test_a_broken_table_names_its_real_line(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        texts(saved(tmp_path, "a.csv", content))


def test_an_array_is_read_in_blocks_with_its_real_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", 7)
    rows = [row | {"n": [1.5e10, True, None]} for row in ROWS * 5]
    assert texts(saved(tmp_path, "a.json", json.dumps(rows))) == EXPECTED * 5
    broken = json.dumps(rows, indent=1)[:-20] + "?]"
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(broken)
    with pytest.raises(InputError, match=f"line {expected.value.lineno}: .* column {expected.value.colno} "):
        texts(saved(tmp_path, "b.json", broken))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(base, "MOST_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(json_rows, "MOST_VALUE_CHARACTERS", 1000)
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", 100)
    rows = [{"text": "a"}, {"text": "b" * 5000}]
    content = {"a.json": json.dumps(rows), "a.csv": table(rows, ["text"])}.get(name, "\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="longer than 1,000 characters"):
        texts(saved(tmp_path, name, content))


@pytest.mark.parametrize(("depth", "fine"), [(99, True), (100, False), (100_000, False)])
def test_nesting_has_a_limit(tmp_path, depth, fine):
    path = saved(tmp_path, "a.jsonl", GOOD + GOOD[:-2] + ', "x": ' + "[" * depth + "]" * depth + "}")
    assert len(read(path, on_invalid="drop")) == 1 + fine


def test_workers_give_what_one_process_does(tmp_path, monkeypatch):
    rows = [*tiny.make_rows(60), {"prompt": "a"}, {"prompt": "a", "completion": 1.5}]
    alone = read(tiny.write_rows(tmp_path / "a.jsonl", rows), on_invalid="drop")
    monkeypatch.setattr(workers, "CHUNK_ROWS", 3)
    together = read(tiny.write_rows(tmp_path / "b.jsonl", rows), on_invalid="drop")
    assert together.digest == alone.digest
    assert [(e.origin.row, e.notes, e.sequences[0].ids.tolist()) for e in together] == [
        (e.origin.row, e.notes, e.sequences[0].ids.tolist()) for e in alone
    ]
    assert [error.origin.row for error in together.parts[0].cached.rejected()] == [61]


def test_the_cache_goes_by_content(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"instruction": "a", "output": "cat"}')
    assert texts(path)[0].endswith("cat</s>]")
    before = path.stat()
    path.write_text('{"instruction": "a", "output": "dog"}')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path)[0].endswith("dog</s>]")
    assert texts(path, prompter_for("pieces"))[0].endswith("Response:\n[dog</s>]")
    assert texts(path, prompter_for(template=tiny.CHATML))[0].endswith("dog<|end|>]")
    assert texts(path, template={"prompt": "{output}", "completion": "{instruction}"}) == ["<s>dog[a</s>]"]
    assert len(texts(path, max_length=6)[0]) < 22
