"""Each supervised turn follows exactly the tokens that inference renders for it."""

import json

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from launcher import InputError, load
from launcher.data import encoder
from launcher.data.chat_template import built_in_template
from launcher.data.formats.base import TYPED
from launcher.data.formats.chat import Chat
from launcher.data.rows import Row
from launcher.spec.data import Source
from tests.support import oracle, templates, tiny
from tests.support.sources import prompter_for, read, texts

TEXT = st.lists(
    st.sampled_from([*tiny.WORDS[:4], " ", " ", "\n", ".", "get", "é", "user", '"']), min_size=1, max_size=6
)
TEXT = TEXT.map("".join).filter(str.strip)
TURNS = st.lists(st.tuples(TEXT, TEXT, st.none() | TEXT), min_size=1, max_size=4)
MOVE = {"name": "move", "parameters": {"y": {"type": "number"}, "x": {"type": "number"}}}
SAY = {"name": "say", "parameters": {"text": {"type": "string"}}}


def chat(*contents, **row):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)], **row}


def calling(tool, arguments, content=None):
    call = {"type": "function", "function": {"name": tool["name"], "arguments": arguments}}
    messages = [
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "done"},
        {"role": "assistant", "content": "far"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


@pytest.fixture
def shown(tmp_path):
    def show(rows, template=None, **source):
        return texts(tiny.write_rows(tmp_path / "rows.jsonl", rows), prompter_for(template=template), **source)

    return show


@pytest.mark.parametrize("tokens", ["bytes", "pieces"])
@pytest.mark.parametrize("style", [*templates.STYLES, "none"])
@given(system=st.none() | TEXT, turns=TURNS)
def test_each_turn_follows_the_tokens_that_inference_renders(style, tokens, system, turns):
    prompter = prompter_for(tokens, templates.STYLES.get(style))
    tokenizer, messages, expected = prompter.tokenizer, [{"role": "system", "content": system}] * bool(system), []
    for question, answer, thought in turns:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, chat_template=prompter.template.source, add_generation_prompt=True
        )
        written = {
            "llama3": f"{answer.strip()}<|end|>",
            "gemma": f"{answer.strip()}<|end|>",
            "mistral": f" {answer.strip()}</s>",
            "qwen3": "<think>\n{}\n</think>\n\n{}<|end|>".format((thought or "").strip("\n"), answer.lstrip("\n")),
            "smollm2": f"{answer}<|end|>",
            "none": f"{answer}</s>",
        }[style]
        # The pieces tokenizer has no é.
        expected.append((prompt["input_ids"], written.replace("é", "") if tokens == "pieces" else written))
        thinks = thought and style == "qwen3"
        messages.append({"role": "assistant", "content": f"<think>{thought}</think>{answer}" if thinks else answer})

    found, examples = [], Chat(prompter, Source(path=".")).examples(Row({"messages": messages}, TYPED))
    for sequence in (sequence for example in examples for sequence in example.sequences):
        ids, edges = sequence.ids.tolist(), np.flatnonzero(np.diff(np.r_[sequence.supervised, False])) + 1
        found += [(ids[:a], prompter.decode(ids[a:b], after=ids[:a])) for a, b in edges.reshape(-1, 2)]
    assert found == expected
    if style == "qwen3":
        assert len(examples) == len(turns)
    elif all(answer == answer.strip() for _, answer, _ in turns) and not (style == "mistral" and system):
        assert len(examples) == 1 or tokens == "pieces"


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@given(st.lists(st.sampled_from([*tiny.WORDS[:6], " ", " ", " ", "\n", "'s", "<|end|>", "1", "\xa0"])).map("".join))
def test_words_from_memory_are_the_tokenizers_own(style, text):
    tokenizer = prompter_for(style).tokenizer
    encode = encoder.Encoder(tokenizer)
    encode(" a" * encoder.FEWEST_CHARACTERS)
    assert encode._later
    assert encode(text, add_special_tokens=True) == tokenizer(text).input_ids


def test_only_the_assistant_is_supervised_although_the_question_holds_the_answer(shown):
    row = chat("say cat", "cat", "cat", "dog", "and?")
    start = "<|start|>user\nsay cat<|end|>\n<|start|>assistant\n"
    assert shown([row], tiny.CHATML) == [
        start + "[cat<|end|>]\n<|start|>user\ncat<|end|>\n<|start|>assistant\n[dog<|end|>]"
    ]
    last = shown([row], tiny.CHATML, turns="last")
    assert last[0].count("[") == 1
    row["messages"][1]["weight"], row["messages"][3]["weight"] = 0, 1.0
    assert shown([row], tiny.CHATML) == last


def test_every_way_of_writing_a_conversation_gives_the_same_tokens(shown):
    messages = [{"role": "system", "content": "be"}, *chat("a", "b", "c", "d")["messages"]]
    names = {"user": "Human", "assistant": "gpt"}
    rows = [
        {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages[1:]], "system": "be"},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}], "tool_calls": None} for m in messages]},
        {"Messages": json.dumps(messages), "tools": "[]"},
        {"instruction": "c", "output": "d", "system": "be", "history": [["a", "b"]]},
        {"instruction": "c", "instances": [{"input": "", "output": "d"}], "system": "be", "history": [["a", "b"]]},
    ]
    for row in rows:
        assert shown([row], tiny.CHATML) == shown([{"messages": messages}], tiny.CHATML)
    apart = {"prompt": messages[:-1], "completion": messages[-1:]}
    assert shown([apart], tiny.CHATML) == shown([{"messages": messages}], tiny.CHATML, turns="last")


def test_alpaca_history_without_a_template_repeats_the_stanford_form(shown):
    [text] = shown([{"instruction": "c", "output": "d", "history": [["a", "b"]]}])
    assert text.endswith(
        "### Instruction:\na\n\n### Response:\n[b</s>]\n\n### Instruction:\nc\n\n### Response:\n[d</s>]"
    )


def test_calls_keep_their_own_keys_and_are_supervised_and_results_are_not(shown, tmp_path):
    rows = [calling(MOVE, {"y": 1, "x": 2.5}), calling(SAY, {"text": 'a "é"'})]
    move, say = shown(rows)
    assert f"\n{json.dumps(rows[0]['tools'][0])}\n" in move
    assert '[<tool_call>\n{"name": "move", "arguments": {"y": 1, "x": 2.5}}\n</tool_call></s>]' in move
    assert '"arguments": {"text": "a \\"é\\""}}' in say
    assert say.endswith("]\n### tool:\ndone\n\n### assistant:\n[far</s>]")
    assert shown([calling(MOVE, '{"y":1,"x":2.5}', ""), calling(SAY, json.dumps({"text": 'a "é"'}))]) == [move, say]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == [move, say]
    turns = [("human", "go"), ("function_call", '{"name": "move", "arguments": {"y": 1, "x": 2.5}}')]
    turns += [("observation", "done"), ("gpt", "far")]
    assert shown([{"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([MOVE])}]) == [
        move
    ]


def test_a_call_ends_in_the_token_that_the_template_ends_it_with(tmp_path):
    prompter, path = prompter_for(template=templates.LLAMA3), tiny.write_rows(tmp_path / "a.jsonl", [calling(SAY, {})])
    assert '[{"name": "say", "parameters": {}}</s>]<|start|>ipython\n\n"done"<|end|>' in texts(path, prompter)[0]
    assert read(path, prompter).each("stop_ids") == [[1, 3]]


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        (calling(SAY, {}), templates.SMOLLM2, "cannot express tool definitions"),
        (calling(SAY, {}) | {"tools": None}, templates.SMOLLM2, "cannot express tool calls"),
        (calling(SAY, {}, "wait"), templates.LLAMA3, "cannot express text beside a tool call"),
        (chat("a", "b", system="be"), tiny.CHATML.replace("messages", "messages if m.role != 'system'"), "the system"),
        ({"messages": [{"role": "assistant", "content": "b", "reasoning": "c"}]}, tiny.CHATML, "express reasoning"),
        ({"messages": chat("a")["messages"] + chat("a", "b")["messages"]}, templates.GEMMA, "roles must alternate"),
        (calling(SAY, "{text: 1}"), None, '"arguments" in message 2 is not valid JSON'),
        (chat("a", "b <think>c</think> d"), templates.QWEN3, "cannot express reasoning"),
        (chat("a"), None, "no assistant turn"),
        (chat("a", None), None, '"content" is null'),
        (chat([{"type": "image"}], "b"), None, "other than text"),
        ({"messages": [{"role": "robot", "content": "a"}]}, None, 'role "robot"'),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, None, "weight 0.5"),
        (chat(*"a" * 2002), None, "more than 2,000 messages"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_nothing_is_left_out_in_silence(shown, row, template, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        shown([row], template)


def test_a_conversation_that_is_too_long_is_dropped_whole(shown):
    rows = [chat("a", "b"), chat("a", "b", "c", " cat" * 99), chat("a", f"<think>{' cat' * 99}</think>b", "c", "d")]
    assert len(shown(rows, templates.QWEN3, max_length=90, overflow="drop")) == 1


def test_a_speakers_name_reaches_a_template_that_prints_it(shown):
    row = chat("a", "b")
    row["messages"][0]["name"] = "cat"
    assert "usercat" in shown([row], tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}{{ m.name }}"))[0]


def test_a_template_that_looks_into_the_text_is_rendered_for_every_turn(shown):
    template = tiny.CHATML.replace("assistant\n", "assistant\n{{ '!' if 'cat' in messages[-1].content }}")
    assert ["assistant\n![b" in text for text in shown([chat("dog", "b"), chat("cat", "b")], template)] == [False, True]


@pytest.mark.parametrize("template", [None, "chatml"])
def test_a_base_model_learns_to_stop_and_exports_its_template(jobs, model_folder, template):
    rows = [chat("the cat", "sat on", "a dog", "ran far"), chat("we go", "red")]
    settings = {"optimizer": {"lr": 1e-2}, "train": {"max_steps": 70}, "model": {"chat_template": template}}
    run = jobs.run(jobs.spec(rows=rows, **settings))
    tuned, asked = load(run), rows[0]["messages"][:-1]
    assert tuned.generate_many(["we go", asked, rows[0]]) == ["red", "ran far", "ran far"]

    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    assert built_in_template(template or "plain", tokenizer) in tokenizer.chat_template
    stock = oracle.peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    stops = json.loads((run / "adapter" / "generation_config.json").read_text())["eos_token_id"]
    answer = stock.generate(**prompt, max_new_tokens=20, eos_token_id=stops)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "ran far" + ("<|im_end|>" if template else "</s>")
