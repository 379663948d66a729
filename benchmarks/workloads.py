"""The rows that every side trains on, as token ids."""

import csv
import json
import random
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import transformers

from launcher.data.cache import cached_source
from launcher.data.limits import Limits
from launcher.data.prompter import Prompter
from launcher.spec.data import Source

Row = dict[str, list[int]]
Texts = Iterator[tuple[str, str]]

GUIDE = """You are filing wire stories for a news desk. Read the headline and the first lines of the story, then \
name the one section in which it belongs. There are four sections, and every story goes into exactly one \
of them.

World: governments, elections, diplomacy, war and peace, courts, crime, disasters, health scares and \
religion, in any country. A story about a trade dispute belongs here when it is mainly about what \
governments said or did, and not about prices or companies.

Sports: matches, races, tournaments, athletes, coaches, transfers, injuries, doping and the Olympic \
Games. A story about the sale of a club belongs here when fans would care more about it than investors \
would.

Business: companies, earnings, mergers, markets, currencies, interest rates, jobs, oil and other \
commodities, airlines, shops and lawsuits over money. A story about a technology company belongs here \
when it is mainly about profit, shares or a takeover.

Sci/Tech: computers, software, the internet, phones, games, security flaws, space flight, climate, \
biology and other research. A story about a technology company belongs here when it is mainly about a \
product, a standard or a discovery.

Go by what the story is about, not by the agency that sent it or the city that it was sent from. Ignore \
stray markup, ticker symbols and broken characters. If two sections fit, choose the one whose readers \
would be most surprised to have missed the story. If the headline and the text seem to disagree, trust \
the text. Opinion pieces, reviews and obituaries go where a news report on the same subject would go, \
however they are written. Do not invent a new section, do not give two, and do not explain your choice. \
Answer with the name of the section alone, spelt exactly as above: World, Sports, Business or Sci/Tech.

"""
SECTIONS = {"1": "World", "2": "Sports", "3": "Business", "4": "Sci/Tech"}


def _instructions(data: Path, unseen: bool) -> Texts:
    name = "code_alpaca_2k.json" if unseen else "alpaca_en_demo.json"
    for row in json.loads((data / "alpaca" / name).read_bytes()):
        yield "\n\n".join(filter(None, (row["instruction"], row["input"]))) + "\n\n", row["output"]


def _few_shot(data: Path, unseen: bool) -> Texts:
    lines = (data / "gsm8k" / ("test.jsonl" if unseen else "train.jsonl")).read_bytes().splitlines()
    pairs = [(f"Question: {row['question']}\nAnswer:", f" {row['answer']}") for row in map(json.loads, lines)]
    shots = "".join(f"{question}{answer}\n\n" for question, answer in pairs[:4])
    return ((shots + question, answer) for question, answer in pairs[4:])


def _long_instruction(data: Path, unseen: bool) -> Texts:
    with (data / "classification" / "ag_news" / "test.csv").open(encoding="utf-8", newline="") as file:
        for label, title, text in islice(csv.reader(file), 800 * unseen, None):
            yield f"{GUIDE}Headline: {title}\nStory: {text}\nSection:", f" {SECTIONS[label]}"


def _natural_instructions(data: Path, unseen: bool) -> Texts:
    """Shuffled, with each task's definition and two of its examples."""
    options = {"num_pos_examples": 2}
    source = Source(path=str(data / "superni"), split="test" if unseen else "train", natural_instructions=options)
    prompter = Prompter(transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M"))
    examples = cached_source(source, prompter, Limits(len(prompter.tokenizer), None, "error"))
    for index in random.Random(0).sample(range(len(examples)), len(examples)):
        ids, start = (sequence := examples[index].sequences[0]).ids.tolist(), sequence.answer_start
        yield prompter.decode(ids[:start], after=[]), prompter.decode(ids[start:-1], after=ids[:start])


_TEXTS: dict[str, Callable[[Path, bool], Texts]] = {
    "instructions": _instructions,
    "few-shot": _few_shot,
    "long-instruction": _long_instruction,
    "natural-instructions": _natural_instructions,
}
WORKLOADS = ("instructions", "documents", "few-shot", "long-instruction")
# Measured on the real rows with SmolLM2's tokenizer: the common prefix, then the mean and the standard deviation of
# the rest of the prompt and of the answer.
_SHAPES = {
    "instructions": (0, (23, 19), (152, 136)),
    "few-shot": (576, (64, 20), (133, 60)),
    "long-instruction": (400, (66, 25), (3, 1)),
    "natural-instructions": (0, (260, 120), (12, 10)),
}


def _row(prompt: list[int], answer: list[int]) -> Row:
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def real_rows(workload: str, data: Path, tokenizer: Any, count: int, block: int, *, unseen: bool) -> list[Row]:
    """With `unseen`, rows from other files than those that the speed was tuned on."""

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    if workload == "documents":
        ids = encode((data / "text" / "wikitext-2" / ("test.txt" if unseen else "valid.txt")).read_text("utf-8"))
        starts = (index * block % (len(ids) - block) for index in range(count))
        return [_row(ids[start : start + 1], ids[start + 1 : start + block]) for start in starts]
    texts = islice(_TEXTS[workload](data, unseen), count)
    return [_row(encode(prompt), [*encode(answer), tokenizer.eos_token_id]) for prompt, answer in texts]


def random_rows(workload: str, vocabulary: int, count: int, block: int) -> list[Row]:
    """Random ids with the real rows' lengths and prefixes, for a machine without the data."""
    rng = random.Random(0)

    def ids(mean: int, deviation: int = 0) -> list[int]:
        length = rng.gammavariate((mean / deviation) ** 2, deviation**2 / mean) if deviation else mean
        return [rng.randrange(vocabulary) for _ in range(max(mean > 0, round(length)))]

    if workload == "documents":
        return [_row(ids(1), ids(block - 1)) for _ in range(count)]
    shared, prompt, answer = _SHAPES[workload]
    prefix = ids(shared)
    return [_row(prefix + ids(*prompt), ids(*answer)) for _ in range(count)]
