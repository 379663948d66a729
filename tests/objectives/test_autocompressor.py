"""AutoCompressor against the method written out on a stock model."""

import json
import random
from itertools import repeat

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from launcher import InputError, load
from launcher.data.example import TokenSequence
from launcher.evaluation.tuned import FEWEST_FOR_PROBE
from launcher.objectives.segments import random_lengths, substeps
from launcher.spec.objectives import AutoCompressorSpec
from tests.support import compressor, oracle, stock, tiny

OBJECTIVE = {"type": "autocompressor", "summary_length": 3, "segment_lengths": [7, 5]}
DOCUMENTS = [np.random.RandomState(n).randint(4, 300, n).tolist() for n in (40, 9, 25, 4, 13, 31)]
TEXT = tiny.sentence(random.Random(0), 30)


def spec_for(jobs, name="llama", stage=None, documents=DOCUMENTS, **sections):
    spec = jobs.spec(name, [{"input_ids": ids} for ids in documents], stage, objective=OBJECTIVE)
    return jobs.changed(jobs.changed(spec, train={"batch_size": 3, "max_steps": 3}), **sections)


def table_of(run):
    return load_file(next(run.glob("*/embed_summary.safetensors")))["embed_summary.weight"]


def plain_curve(model, lengths_at, accumulate=True):
    table = model.get_input_embeddings()(torch.ones(3, dtype=torch.long)).detach().requires_grad_()
    parameters = [table, *(p for p in model.parameters() if p.requires_grad)]
    optimizer, curve = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0), []
    for index in range(3):
        documents = [torch.tensor(ids) for ids in DOCUMENTS[index % 2 * 3 :][:3]]
        loss = compressor.step(model, table, documents, lengths_at(index + 1), accumulate)
        curve.append((loss, torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()))
        optimizer.step()
        optimizer.zero_grad()
    return curve, table.detach()


def fixed(_):
    return lambda _: repeat([7, 5])


@pytest.mark.parametrize(
    ("name", "method", "ranks", "stage", "settings"),
    [
        *((name, "lora", 1, 0, {}) for name in ("llama", "gemma3", "opt", "gpt2", "gpt_neox", "falcon")),
        ("llama", "lora", 1, 0, {"accumulate_summary": False, "recompute_segments": True}),
        ("llama", "lora", 2, 0, {}),
        ("llama", "lora", 2, 2, {}),
        ("llama", "lora", 2, 3, {"recompute_segments": True}),
        ("opt", "full", 1, 0, {"recompute_segments": True}),
        ("opt", "full", 2, 1, {}),
        ("opt", "full", 2, 2, {}),
        ("gpt2", "full", 2, 3, {"accumulate_summary": False}),
        ("falcon", "full", 2, 3, {}),
    ],
)
def test_each_step_equals_the_written_out_method(jobs, model_folder, tmp_path, name, method, ranks, stage, settings):
    model, own = oracle.stock_model(base := model_folder(name)), {"type": "full"}
    if method == "lora":
        own = {"init_from": oracle.random_adapter(base, tmp_path / "start")}
        model = oracle.peft_model(base, own["init_from"], trainable=True)
    run = jobs.run(spec_for(jobs, name, stage, method=own, objective=settings), ranks)
    curve, table = plain_curve(model, fixed, settings.get("accumulate_summary", True))
    oracle.assert_curve(run, curve)
    torch.testing.assert_close(table_of(run), table, rtol=0, atol=2e-5)
    if method == "lora":
        trained = dict(oracle.peft_model(base, run / "adapter").named_parameters())
        torch.testing.assert_close(trained, dict(model.named_parameters()), rtol=0, atol=1e-4)


def test_no_gradient_crosses_a_substep(jobs):
    def norm_of_summary_gradient(supervised):
        labels = [id_ if place in supervised else -100 for place, id_ in enumerate(DOCUMENTS[0])]
        rows = [{"input_ids": DOCUMENTS[0], "labels": labels}, {"input_ids": DOCUMENTS[2]}]
        spec = jobs.spec(rows=rows, objective=OBJECTIVE, train={"batch_size": 1, "max_steps": 1})
        return (table_of(jobs.run(spec)).diff(dim=0) != 0).any()  # they start alike

    assert norm_of_summary_gradient(range(20, 24))
    assert not norm_of_summary_gradient(range(13, 20))  # which the second substep's first segment predicts


def test_random_lengths_resume_on_another_layout(jobs, model_folder):
    spec = spec_for(jobs, method="full", objective={"randomize_segments": True}, train={"max_steps": 1, "seed": 5})
    jobs.run(jobs.changed(spec, 3), 2)
    run = jobs.run(jobs.changed(spec, train={"max_steps": 3, "micro_batch_tokens": 8}))

    def drawn(step):
        def lengths(ids):
            rng = np.random.RandomState([5, step, *divmod(TokenSequence.of([], ids.tolist()).key, 2**32)])
            return (random_lengths(12, 2, 512, rng) for _ in repeat(None))

        return lengths

    curve = plain_curve(oracle.stock_model(model_folder("llama")), drawn)[0]
    oracle.assert_curve(run, curve)
    assert abs(curve[0][0] - plain_curve(oracle.stock_model(model_folder("llama")), fixed)[0][0][0]) > 1e-3


@given(st.integers(2, 5), st.integers(2, 40), st.integers(0, 40), st.integers(0, 99))
def test_random_lengths_fill_the_substep_within_the_limit(parts, usual, room, seed):
    lengths = random_lengths(parts * usual, parts, usual + room, np.random.RandomState(seed))
    assert (len(lengths), sum(lengths)) == (parts, parts * usual)
    assert 2 <= min(lengths) <= max(lengths) <= usual + room


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(2, 4), st.integers(2, 80), st.booleans())
def test_every_token_is_read_and_all_but_a_substeps_first_are_predicted(lengths, count, size, randomize):
    spec = AutoCompressorSpec(segment_lengths=lengths, segments_per_substep=count, randomize_segments=randomize)
    found = list(substeps(spec, TokenSequence.of([], list(range(size))), (0, 1)))
    assert [id_ for own in found for segment in own for id_ in segment.ids] == list(range(size - 1))
    firsts = np.cumsum([0, *(sum(spec.substep_lengths(index)) for index in range(size))])
    assert [id_ for own in found for one in own for id_ in one.labels] == sorted({*range(size)} - {*firsts})


def test_a_document_may_be_longer_than_the_context(jobs, tmp_path):
    base = tiny.save_model(tmp_path / "short", "gpt2", n_positions=24)
    (text := tmp_path / "book.txt").write_text(TEXT)
    run = jobs.run(jobs.spec(base, objective=OBJECTIVE, data={"train": str(text)}))
    [line] = oracle.metrics(run)
    assert line["train/tokens"] == len(tiny.make_tokenizer()(TEXT).input_ids) + 1 > 30
    assert line["train/substep_2-nll"] > 0


@pytest.mark.parametrize(("name", "ranks", "stage"), [("llama", 2, 3), ("opt", 1, 0)])
def test_scores_by_segment_also_with_other_lengths(jobs, zerolora, model_folder, name, ranks, stage):
    held_out = {"path": jobs.data([{"input_ids": ids[::-1]} for ids in DOCUMENTS[:3]]), "name": "x"}
    run = jobs.run(spec_for(jobs, name, stage, data={"eval": held_out}), ranks)
    model = oracle.peft_model(model_folder(name), run / "adapter")

    def check(scores, lengths):
        each = [
            list(compressor.substep_logits(model, table_of(run), torch.tensor(ids[::-1]), repeat(lengths)))
            for ids in DOCUMENTS[:3]
        ]
        whole = [torch.cat(parts) for parts in zip(*(pair for own in each for pair in own), strict=True)]
        logits, labels = (torch.cat([own[1][part][lengths[0] :] for own in each if own[1:]]) for part in (0, 1))
        expected = {"loss": F.cross_entropy(*whole), "substep_1-seg1-nll": (nll := F.cross_entropy(logits, labels))}
        expected |= {"substep_1-seg1-acc": (logits.argmax(1) == labels).float().mean(), "substep_1-seg1-ppl": nll.exp()}
        assert {key: scores[key] for key in expected} == pytest.approx({k: v.item() for k, v in expected.items()}, 1e-4)
        assert scores["substep_1-seg1-numtokens"] == len(labels)

    check(stock.report(run)["eval"]["x"], [7, 5])
    for lengths in ([4, 9], [6, 6]):
        assert zerolora("eval", run, f"--set=objective.segment_lengths={lengths}").returncode == 0
    check(json.loads((run / "eval_step3_4-9.json").read_text())["eval"]["x"], [4, 9])
    assert json.loads((run / "eval_step3_6-6.json").read_text())["global_step"] == 3


@pytest.mark.parametrize(("name", "method"), [("llama", "lora"), ("opt", "lora"), ("gpt2", "full"), ("falcon", "lora")])
def test_a_summary_is_made_and_read_as_in_the_written_out_method(jobs, model_folder, name, method):
    run = jobs.run(spec_for(jobs, name, method=method))
    tuned, table = load(run), table_of(run)
    model = (
        oracle.stock_model(run / "model")
        if method == "full"
        else oracle.peft_model(model_folder(name), run / "adapter")
    )
    ids, expected = torch.tensor(tuned.tokenizer(TEXT).input_ids), table[:0]
    for segment in (part for pair in ids.split(12) for part in pair.split(7)):
        expected = torch.cat([expected, compressor.read(model, expected, segment, table)[1]])
    without = tuned.log_prob("the cat", " sat")
    torch.testing.assert_close(summary := tuned.compress(TEXT), expected, rtol=0, atol=2e-4)
    more = torch.tensor(tuned.tokenizer(TEXT * 3, add_special_tokens=False).input_ids)
    longer = expected
    for segment in (part for pair in more.split(12) for part in pair.split(7)):
        longer = torch.cat([longer, compressor.read(model, longer, segment, table)[1]])
    assert len(more) > FEWEST_FOR_PROBE * 7, "so that a path is taken that reads each vector once"
    torch.testing.assert_close(tuned.compress(TEXT * 3, summary), longer, rtol=0, atol=5e-4)

    def logits(ids):
        return compressor.read(model, expected, torch.tensor(ids), table[:0])[0]

    prompt, answer = (tuned.tokenizer(text, add_special_tokens=False).input_ids for text in ("the cat", " sat</s>"))
    wanted = -F.cross_entropy(logits(prompt + answer)[len(prompt) - 1 : -1], torch.tensor(answer), reduction="sum")
    assert tuned.log_prob("the cat", " sat", summary=summary) == pytest.approx(wanted.item(), abs=1e-3)
    written = list(prompt)
    for _ in range(4):
        written.append(int(logits(written)[-1].argmax()))
    for count in (1, 4):
        answers = tuned.generate_many(["the cat", "a", "we go far", "red"][:count], 4, summary=summary)
        assert answers[0] == tuned.tokenizer.decode(written[len(prompt) :])
    assert tuned.log_prob("the cat", " sat") == without


def test_stored_summaries_serve_each_form_of_their_model_and_no_other(jobs, zerolora, tmp_path):
    run, other = (jobs.run(spec_for(jobs, train={"seed": seed})) for seed in (0, 1))
    (text := tmp_path / "context.txt").write_text(TEXT, "utf-8-sig")
    file = tmp_path / "s.safetensors"
    assert zerolora("compress", run, "--input", text, "--to", file).returncode == 0
    assert zerolora("export", run, "--format=merged", "--to", tmp_path / "merged").returncode == 0
    expected = load(run).generate("the", 5, summary=(summary := load(run).compress(TEXT)))
    torch.testing.assert_close(load_file(file)["summary"], summary)
    for form in (run, run / "checkpoints" / "step-3", tmp_path / "merged"):
        answer = zerolora("generate", form, "--summary", file, "--prompt=the", "--max-new-tokens=5", "--json")
        assert json.loads(answer.stdout)["answer"] == expected
    refusal = zerolora("generate", other, "--summary", file, "--prompt=the")
    assert (refusal.returncode, "another model" in refusal.stderr) == (2, True)
    with pytest.raises(InputError, match="another model"):
        load(other).log_prob("a", " b", summary=summary)


def test_summary_tokens_start_as_a_text_in_turn(jobs, model_folder):
    run = jobs.run(spec_for(jobs, objective={"init_text": " the cat"}, optimizer={"lr": 1e-9}))
    first, second = tiny.make_tokenizer()(" the cat", add_special_tokens=False).input_ids
    embedding = oracle.stock_model(model_folder("llama")).get_input_embeddings()
    torch.testing.assert_close(table_of(run), embedding.weight[[first, second, first]])


@pytest.mark.parametrize("method", ["lora", "full"])
def test_training_goes_on_from_a_result_with_its_summary_tokens(jobs, method):
    first = jobs.run(spec_for(jobs, method=method))
    start = {"method": {"init_from": str(first)}} if method == "lora" else {"model": {"name": str(first / "model")}}
    second = jobs.run(jobs.changed(spec_for(jobs, method={"type": method}, optimizer={"lr": 1e-9}), **start))
    torch.testing.assert_close(table_of(second), table_of(first))


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"objective": {"segments_per_substep": 1}}, "could never learn"),
        ({"objective": {"segment_lengths": 39}}, "no gradient"),
        ({"objective": {"segment_lengths": [600, 5]}}, "context is 512"),
        ({"method": "prompt"}, "vectors of its own"),
        ({"name": "t5"}, "needs a decoder"),
    ],
)
def test_settings_that_cannot_work_are_refused(jobs, sections, message):
    with pytest.raises(InputError, match=message):
        jobs.run(spec_for(jobs, **sections))


def test_without_summary_tokens_each_segment_is_read_alone(jobs, model_folder):
    run = jobs.run(spec_for(jobs, objective={"summary_length": 0}, train={"max_steps": 1}))
    model, documents = oracle.stock_model(model_folder("llama")), map(torch.tensor, DOCUMENTS[:3])
    expected = compressor.step(model, torch.zeros(0, 32), documents, fixed(0))
    assert oracle.metrics(run)[0]["train/loss"] == pytest.approx(expected, abs=1e-4)


def test_a_model_trained_from_scratch_recalls_a_key_through_its_summary_alone(jobs, model_folder):
    rng, tokenizer, keys = random.Random(0), tiny.make_tokenizer(), [f" {word}" for word in tiny.WORDS[:8]]

    def context(key):
        words = [f" {word}" for word in rng.choices(tiny.WORDS[8:], k=7)]
        words[rng.randrange(7)] = key
        return "".join(words)

    rows = [{"prompt": context(key) + ":", "completion": key} for key in rng.choices(keys, k=4000)]
    assert len(tokenizer(rows[0]["prompt"]).input_ids) == 9  # so the question opens the second segment
    config = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = {"name": "llama", "random_weights": True, "tokenizer": model_folder("llama"), "config_overrides": config}
    spec = jobs.spec(rows=rows, model=model, method="full", objective=OBJECTIVE | {"segment_lengths": 8})
    tuned = load(jobs.run(jobs.changed(spec, optimizer={"lr": 3e-3}, train={"batch_size": 32, "max_steps": 200})))

    asked = rng.choices(keys, k=200)
    through = sum(tuned.generate(":", 1, summary=tuned.compress(context(key))) == key for key in asked)
    without = asked.count(tuned.generate(":", 1))
    print(f"Of 200 keys, {through} are recalled through the summary, and {without} without it.")
    assert through >= 190
    assert without <= 40
