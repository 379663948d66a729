"""The tokens that are trained are the ones that the model sees at inference."""

import json

import pytest
from transformers import AutoTokenizer

from launcher import load
from tests.support import oracle, tiny


@pytest.fixture
def preview(jobs, zerolora, tmp_path):
    """Returns each example's prompt ids and supervised ids, and the tokenizer."""

    def run(rows, tokenizer=None, source=None, **data):
        base = tiny.save_model(tmp_path / "base", "llama", tokenizer)
        spec = jobs.spec(base, data={"train": {"path": jobs.data(rows)} | (source or {})} | data)
        result = zerolora("preview", jobs.file(spec), "--json")
        assert result.returncode == 0, result.stderr
        examples = []
        for line in map(json.loads, result.stdout.splitlines()):
            start = sum(label == -100 for label in line["labels"])
            assert line["labels"][start:] == line["input_ids"][start:]
            examples.append((line["input_ids"][:start], line["input_ids"][start:]))
        return examples, AutoTokenizer.from_pretrained(base)

    return run


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("answer", ["get()", " get()", "\n\nget", "  two  spaces "])
def test_prompt_and_answer_never_merge_and_no_space_is_gained_or_lost(preview, style, answer):
    [(prompt, supervised)], tokenizer = preview(
        [{"prompt": "Call db.", "completion": answer}], tiny.make_tokenizer(style)
    )
    assert prompt == tokenizer("Call db.").input_ids
    assert tokenizer.decode(prompt[1:] + supervised) == f"Call db.{answer}</s>"
    if style == "pieces":
        assert tokenizer("Call db.get()").input_ids[: len(prompt)] != prompt, "joined, they would merge"


@pytest.mark.parametrize(("around", "starts"), [("<s> $A", 1), ("<s> $A </s>", 1), ("$A", 0)])
def test_a_row_starts_with_one_bos_or_with_none_and_ends_with_one_eos(preview, around, starts):
    tokenizer = tiny.make_tokenizer(around=around, chat_template="{{ bos_token }}" * starts + tiny.CHATML)
    typed = [{"prompt": "<s>" * starts + "a cat", "completion": " sat</s>"}, {"prompt": "a cat", "completion": " sat"}]
    for rows in (typed, [{"instruction": "a cat", "output": "sat"}]):
        for prompt, supervised in preview(rows, tokenizer)[0]:
            assert prompt.count(0) == prompt[:1].count(0) == starts
            assert 1 not in prompt
            assert supervised.count(1) + supervised.count(3) == 1


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (tiny.CHATML, "a mat<|end|>"),
        (
            "{% for m in messages %}{{ '[Q] ' + m.content + ' [/Q]' if m.role == 'user' "
            "else ' ' + m.content + eos_token }}{% endfor %}",
            " a mat</s>",
        ),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            " a mat</s>",
        ),
        (tiny.CHATML.replace("assistant\n", "assistant\n<think></think>"), "a mat<|end|>"),
    ],
    ids=["chatml", "no generation prompt", "no end token", "another opening"],
)
def test_alpaca_rows_follow_the_chat_template(preview, style, template, answer):
    row = {"instruction": "Go on.", "input": "the cat", "output": "a mat"}
    [(prompt, supervised)], tokenizer = preview([row], tiny.make_tokenizer(style, chat_template=template))
    messages = [{"role": "user", "content": "Go on.\n\nthe cat"}]
    assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(prompt + supervised) == tokenizer.decode(prompt) + answer


def test_an_empty_alpaca_input_in_any_spelling_gives_the_prompt_without_input(preview):
    row = {"instruction": "Go.", "output": "far"}
    examples, tokenizer = preview([row, *(row | {"input": empty} for empty in (None, "", "  ", float("nan"), "x"))])
    texts = [tokenizer.decode(prompt) for prompt, _ in examples]
    assert len(set(texts[:-1])) == 1
    assert texts[0].endswith("request.\n\n### Instruction:\nGo.\n\n### Response:\n")
    assert texts[-1].endswith("### Instruction:\nGo.\n\n### Input:\nx\n\n### Response:\n")


def test_templates_fill_any_columns_and_where_and_limit_choose_rows(preview):
    rows = [{"q": f" {n} ", "a": n, "reward": reward} for n, reward in enumerate([0, 0, 1, 1.0, 0.5, "1", 1])]
    template = {"prompt": "{{Q}} {q}:", "completion": " {a}\n", "strip": ["q"]}
    examples, tokenizer = preview(rows, source={"template": template, "where": {"reward": 1.0}, "limit": 3})
    assert [tuple(map(tokenizer.decode, example)) for example in examples] == [
        (f"<s>{{Q}} {n}:", f" {n}\n</s>") for n in (2, 3, 5)
    ]


def test_overflow_drops_or_truncates_and_always_leaves_a_target(preview):
    rows = [
        {"prompt": "a" + " cat" * 78, "completion": " dog" * 5},
        {"prompt": "a", "completion": " dog" * 100},
        {"prompt": "a", "completion": " dog"},
    ]
    whole = preview(rows)[0]
    assert preview(rows, max_length=64, overflow="drop")[0] == whole[2:]
    cut = preview(rows, max_length=64, overflow="truncate")[0]
    assert cut == [([0, *whole[0][0][-57:]], whole[0][1]), (whole[1][0], whole[1][1][:62]), whole[2]]


def test_ready_made_tokens_lose_their_padding(preview):
    row = {"input_ids": [5, 6, 7, 1, 1], "labels": [-100, -100, 7, 1, 1], "attention_mask": [1, 1, 1, 1, 0]}
    assert preview([row, {"input_ids": [8, 9, 10]}])[0] == [([5, 6], [7, 1]), ([8], [9, 10])]


def test_an_overfitted_model_stops_although_pad_is_the_end_token(jobs):
    rows = [
        {"prompt": "the cat:", "completion": " sat on a mat"},
        {"prompt": "a dog and a cat ran:", "completion": " far"},
    ]
    run = jobs.run(jobs.spec(rows=rows, optimizer={"lr": 1e-2}, train={"max_steps": 40}))
    tuned = load(run)
    assert tuned.tokenizer.pad_token_id == tuned.tokenizer.eos_token_id
    assert tuned.generate_many([row["prompt"] for row in rows]) == [row["completion"] for row in rows]
    assert oracle.metrics(run)[0]["train/tokens"] == sum(len(ids) for ids, _ in oracle.encode(run / "adapter", rows))


def test_the_plain_preview_marks_the_supervised_text(jobs, zerolora):
    spec = jobs.spec(rows=[{"prompt": "[red]a:", "completion": " cat"}] * 3)
    shown = zerolora("preview", jobs.file(spec), "--limit", 2).stdout
    assert shown.count("<s>[red]a:[[ cat</s>]]") == 2
    assert "line 2" in shown


def test_a_template_that_moves_the_system_text_still_writes_the_answer_its_own_way(preview):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q] "
        "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/Q]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = {"system": "Be brief.", "instruction": "Go.", "output": "far"}
    [example], tokenizer = preview([row], tiny.make_tokenizer(chat_template=template))
    assert list(map(tokenizer.decode, example)) == ["[Q] Be brief. Go.[/Q]", " far</s>"]
