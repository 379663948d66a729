"""Text to ids, exactly as the tokenizer gives them, without asking it twice about the same word."""

import re
from functools import cached_property
from itertools import chain
from typing import Any

MOST_WORDS, LONGEST_WORD = 200_000, 40
FEWEST_CHARACTERS = 1 << 16  # before that, looking through the vocabulary would cost more than it saves
_GAP = re.compile(r" (?<=\S )(?=\S)")
_SPANS_A_GAP = re.compile(r"[^ĠĊĉč▁\s][Ġ▁ ]")
_SAMPLE = (
    "We've 12 3456 cats , 'll go. \n x  y\t z? ! (a) -b 's $5 é ñ́ 日本 語 😀 "
    "I'M OK.\n\n  def f(a, b): return a + b ;\r\n \" end "
)


class _Words(dict[str, list[int]]):
    def __init__(self, encoder: "Encoder", before: str) -> None:
        self._encoder, self._before = encoder, before

    def __missing__(self, word: str) -> list[int]:
        ids = self._encoder.directly(self._before + word)
        if len(self) >= MOST_WORDS:
            self.clear()
        if len(word) <= LONGEST_WORD:
            self[word] = ids
        return ids


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        self._first, self._later = _Words(self, ""), _Words(self, " ")
        self._characters = 0

    def __call__(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        self._characters += len(text)
        if self._characters < FEWEST_CHARACTERS or not self._around or not text:
            return self.directly(text, add_special_tokens=add_special_tokens)
        ids = self._by_words(text)
        return self._around[0] + ids + self._around[1] if add_special_tokens else ids

    def directly(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        backend = self._backend
        if backend is not None and backend.truncation is None and backend.padding is None:
            return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _by_words(self, text: str) -> list[int]:
        first, *later = _GAP.split(text)
        return [*self._first[first], *chain.from_iterable(map(self._later.__getitem__, later))]

    @cached_property
    def _around(self) -> tuple[list[int], list[int]] | None:
        """The special tokens on either side of a text, if a single space between two words always ends a token."""
        tokenizer = self._tokenizer
        added = tokenizer.added_tokens_decoder.values()
        if self._backend is None or getattr(self._backend.model, "dropout", None) or any(one.rstrip for one in added):
            return None
        if _SPANS_A_GAP.search("\n".join(tokenizer.get_vocab())):
            return None
        sample = _SAMPLE + " a ".join(f"{token.content} b{token.content}c" for token in list(added)[:20])
        ids, closed = self.directly(sample), self.directly(sample, add_special_tokens=True)
        start = next((at for at in range(len(closed)) if closed[at : at + len(ids)] == ids), None)
        return None if start is None or ids != self._by_words(sample) else (closed[:start], closed[start + len(ids) :])
