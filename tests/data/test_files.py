"""Files as people save them give the examples of a clean one."""

import json
import os

import pytest

from launcher import InputError
from launcher.data.cache import ExampleSet, cached_source
from launcher.data.limits import Limits
from launcher.data.prompter import Prompter
from launcher.spec.data import Source
from tests.support import tiny

ROWS = [{"prompt": "café\u2028a", "completion": "one\ntwo"}, {"prompt": "b", "completion": "three"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
EXPECTED = ["<s>café\u2028aone\ntwo</s>", "<s>bthree</s>"]


def texts(path, tokenizer=None, max_length=None, **source):
    prompter = Prompter(tokenizer or tiny.make_tokenizer())
    cached = cached_source(Source(path=str(path), **source), prompter, Limits(tiny.VOCABULARY, max_length, "truncate"))
    return [prompter.tokenizer.decode(example.sequences[0].ids) for example in ExampleSet([cached])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\n".join(LINES)),
        ("a.jsonl", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("a.jsonl", "\n \n" + "\n\n".join(LINES) + "\n\n"),
        ("A.JSONL", "\n".join(LINES)),
        ("lines.json", "\n".join(LINES)),
        ("array.jsonl", json.dumps(ROWS)),
        ("my [v2] data.json", "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("a.jsonl", "\n".join(LINES).replace('"prompt"', '" Prompt "').replace('"completion"', '"COMPLETION"')),
        ("a.jsonl", "\n".join(LINES).replace('"prompt"', '"input"').replace('"completion"', '"output"')),
        ("a.jsonl", '{"prompt": "", "completion": null}\n{}\n'.join(line + "\n" for line in LINES)),
        ("a.json", json.dumps([row | {"unused": extra} for row, extra in zip(ROWS, ([1, {}], "x"), strict=True)])),
    ],
)
def test_variants_give_the_same_examples(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert texts(tmp_path / name) == EXPECTED


def test_other_encodings_need_naming(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("\n".join(LINES), encoding="utf-16")
    with pytest.raises(InputError, match='"encoding"'):
        texts(path)
    assert texts(path, encoding="utf-16") == EXPECTED


def test_numbers_are_trained_as_written(tmp_path):
    answers = ['"seven"', "42", "0", "2.5", "1.10", "1e3", "true", '"None"']
    (tmp_path / "a.jsonl").write_text("\n".join(f'{{"prompt": "n", "completion": {a}}}' for a in answers))
    assert texts(tmp_path / "a.jsonl") == ["<s>n" + answer.strip('"') + "</s>" for answer in answers]


def test_the_cache_goes_by_content(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"instruction": "a", "output": "cat"}')
    assert texts(path)[0].endswith("cat</s>")
    before = path.stat()
    path.write_text('{"instruction": "a", "output": "dog"}')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path)[0].endswith("dog</s>")
    assert texts(path, tiny.make_tokenizer("pieces"))[0].endswith("Response:\ndog</s>")
    assert texts(path, tiny.make_tokenizer(chat_template=tiny.CHATML))[0].endswith("dog<|end|>")
    assert texts(path, template={"prompt": "{output}", "completion": "{instruction}"}) == ["<s>doga</s>"]
    assert len(texts(path, max_length=6)[0]) < 20
