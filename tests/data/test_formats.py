"""Documents, Natural Instructions, and telling formats from their columns."""

import json

import pytest

from launcher import InputError
from launcher.data.containers import plain
from tests.support import tiny
from tests.support.sources import prompter_for, read, texts

SHOWN = [{"input": f" in {n}", "output": f"out {n}!", "explanation": f"why {n}"} for n in (1, 2)]
TASK = {
    "Definition": ["Say it ", "unused"],
    "Categories": ["Title Generation", "Other"],
    "Positive Examples": SHOWN,
    "Negative Examples": SHOWN[:1],
    "Instances": [{"id": f"t-{n}", "input": f"cat {n}", "output": [f"a {n}", f"the {n}"]} for n in range(150)],
}
ASKED = "Now complete the following example -\nInput: cat 0.\nOutput: "


@pytest.fixture
def tasks(tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "splits" / "default").mkdir(parents=True)
    for split, name in (("train", "task1_a"), ("test", "task2_b")):
        (tmp_path / "tasks" / f"{name}.json").write_text(json.dumps(TASK, indent=4))
        (tmp_path / "splits" / "default" / f"{split}_tasks.txt").write_bytes(f"\ufeff{name}\r\n\r\n".encode())
    return tmp_path


def prompts(path, **options):
    shown = texts(path, natural_instructions={"max_num_instances_per_task": None} | options)
    return [text.removeprefix("<s>").partition("[")[0] for text in shown]


def test_every_prompt_option(tasks):
    assert prompts(tasks)[0] == f"Definition: Say it.\n\n{ASKED}"
    assert prompts(tasks, add_task_name=True, add_task_definition=False)[0] == f"task1_a. {ASKED}"
    assert prompts(tasks, num_pos_examples=2, num_neg_examples=2)[0] == (
        "Definition: Say it.\n\n Positive Example 1 -\nInput: in 1.\n Output: out 1!\n\n"
        f" Positive Example 2 -\nInput: in 2.\n Output: out 2!\n\n"
        f" Negative Example 1 -\nInput: in 1.\n Output: out 1!\n\n{ASKED}"
    )
    explained = prompts(tasks, num_pos_examples=1, add_explanation=True)[0]
    assert explained.endswith(f" Output: out 1!\n Explanation: why 1.\n\n{ASKED}")
    assert len({prompt.partition("Now")[0] for prompt in prompts(tasks, tk_instruct=True)}) == 5


def test_examples_are_added_while_they_fit_and_the_rest_is_cut(tasks):
    one = prompts(tasks, num_pos_examples=1)[0]
    room = len(prompter_for().tokenizer(one).input_ids)
    assert prompts(tasks, num_pos_examples=2, max_source_length=room)[0] == one
    assert "Example" not in prompts(tasks, num_pos_examples=2, max_source_length=room - 1)[0]
    cut = read(tasks, natural_instructions={"max_source_length": 5, "max_target_length": 2})
    assert {(len(e.sequences[0]), e.sequences[0].answer_start, e.was_cut) for e in cut} == {(7, 5, True)}


def test_instances_are_drawn_and_test_tasks_use_their_first_hundred(tasks):
    train = read(tasks)
    assert len(train) == 100
    assert train[99].origin.row > 100
    assert {text.partition("[")[2].split()[0] for text in texts(tasks)} == {"a", "the"}
    for path, split in (
        (tasks, "test"),
        (tasks / "splits/default", "auto"),
        (tasks / "splits/default/test_tasks.txt", "train"),
    ):
        assert [example.origin.row for example in read(path, split=split)] == list(range(1, 101))
    few = read(tasks, split="test", natural_instructions={"max_num_instances_per_eval_task": 10})
    assert len(few) == 10 < few[9].origin.row <= 100
    notes = {"references": ["a 0", "the 0"], "id": "t-0", "task": "task2_b", "category": "title_generation"}
    assert read(tasks, split="test")[0].notes == notes
    assert len(read(tasks, limit=7)) == 7


def test_a_bad_instance_costs_only_itself(tmp_path):
    instances = [{"input": "a", "output": output} for output in (["b"], [], ["c"], None)]
    kept = read(tiny.write_rows(tmp_path / "task.json", [TASK | {"Instances": instances}]), on_invalid="drop")
    assert [example.origin.row for example in kept] == [1, 3]
    assert [error.origin.row for error in kept.parts[0].cached.rejected()] == [2, 4]


def test_ready_made_tokens_obey_the_masks_of_trl(tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}])
    assert read(path)[0].sequences[0].labels.tolist() == [-100, -100, 7]


@pytest.mark.parametrize("around", ["<s> $A", "$A"])
@pytest.mark.parametrize("length", [3, 7, 8, 500])
def test_documents_are_cut_into_blocks_that_lose_no_token(tmp_path, around, length):
    prompter, text = prompter_for(around=around), "the cat sat\n\non a mat and\n" * 6
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    blocks = [example.sequences[0] for example in read(tmp_path / "a.txt", prompter, length, "error")]
    own = [block.ids[int(around != "$A") :].tolist() for block in blocks]
    assert [id_ for ids in own for id_ in ids] == [*prompter.tokenizer(text, add_special_tokens=False).input_ids, 1]
    assert all(block.supervised[1:].all() and 2 <= len(block) <= length for block in blocks)


def test_a_text_file_may_hold_many_documents_or_one_long_one(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("\n = a =\ncat\n = = b = =\n = c =\ndog")
    found = texts(tmp_path / "a.txt", document_start=" = [^=]")
    assert found == ["<s>[\n = a =\ncat\n = = b = =\n</s>]", "<s>[ = c =\ndog</s>]"]
    monkeypatch.setattr(plain, "PART_CHARACTERS", 12)
    assert texts(tmp_path / "a.txt") == ["<s>[\n = a =\ncat\n]", "<s>[ = = b = =\n = c =\n]", "<s>[dog</s>]"]


@pytest.mark.parametrize(
    ("row", "format_"),
    [
        ({"question": "a", "answer": "b"}, "alpaca"),
        ({"instruction": "a", "output": "b", "text": "a b"}, "alpaca"),
        ({"prompt": "a", "messages": [{"role": "assistant", "content": "b"}]}, "chat"),
        ({"question": "a", "answer": "b", "messages": [{"role": "assistant", "content": "b"}]}, "chat"),
        ({"text": "a", "url": "b"}, "text"),
        ({"text": "a", "summary": "b"}, None),
    ],
)
def test_the_columns_choose_the_format(tmp_path, row, format_):
    path = tiny.write_rows(tmp_path / "a.jsonl", [row])
    if format_:
        assert read(path).each("form") == [{"format": format_}]
    else:
        with pytest.raises(InputError, match="match no format"):
            read(path)


def test_a_passage_beside_a_question_is_part_of_the_prompt(tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"question": "a", "passage": "cat", "answer": True, "title": "x"}])
    assert texts(path, prompter_for(template=tiny.CHATML))[0].startswith("<|start|>user\na\n\ncat<|end|>")
    assert read(path).each("unused_columns") == [["title"]]
