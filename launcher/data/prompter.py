"""Turning prompts and answers into the tokens that the model sees at inference."""

import re
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from launcher.data.chat_template import ChatTemplate, Text
from launcher.data.encoder import Encoder
from launcher.data.example import ModelKind, TokenSequence
from launcher.errors import InputError
from launcher.files import json_digest

_ANCHORS = ("\n", "\t", "0", ".", "x")
REMEMBERED_STRETCHES = 512


class Prompter:
    def __init__(self, tokenizer: Any, today: date | None = None, kind: ModelKind = "decoder") -> None:
        self.tokenizer, self.kind = tokenizer, kind
        self.template = ChatTemplate(tokenizer, today)
        self._today = today
        self.encode = Encoder(tokenizer)
        self._bos, self._eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._stretch = lru_cache(REMEMBERED_STRETCHES)(self._between)

    @cached_property
    def digest(self) -> str:
        """Changes whenever the same text could give other tokens."""
        sample = self.tokenizer("A sample, in 2 parts.")["input_ids"]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else [type(self.tokenizer).__name__, self.tokenizer.get_vocab()]
        return json_digest(
            [rules, sample, self.template.source, self.tokenizer.special_tokens_map, str(self._today), self.kind]
        )

    def stop_id(self, *, chat: bool) -> int:
        """The token that ends an answer."""
        stop = self.template.turn_end[0] if chat and self.kind == "decoder" else None
        if stop is None and self._eos is None:
            raise InputError("model.name: the tokenizer has no end token, so the model could never learn to stop.")
        return int(self._eos if stop is None else stop)

    def prompt_ids(self, text: Text) -> list[int]:
        if self.kind != "decoder":  # an encoder reads a whole text, with the tokens that close one
            return self.encode(text.prompt, add_special_tokens=True)
        if text.chat:
            return self._encode_chat(text.prompt)
        ids = self.encode(text.prompt, add_special_tokens=True)
        # A tokenizer may add a start that the text has already, or close the text as if nothing were to follow.
        doubled = self._around[0] == self._bos and ids[:2] == [self._bos, self._bos]
        return ids[int(doubled) : -1 if self._around[-1] == self._eos else None]

    def answer_ids(self, text: Text) -> list[int]:
        """The answer as it follows its prompt, closed by exactly one stop token."""
        if self.kind != "decoder":
            ids = self.encode(text.answer, add_special_tokens=True)
        else:
            ids = self._continuation(text) if self._adds_leading_space and text.prompt else self.encode(text.answer)
        stop = self._stop_of(text)
        return ids if ids[-1:] == [stop] else [*ids, stop]

    def encode_pair(self, first: str, second: str) -> list[int]:
        return list(self.tokenizer(first, second, verbose=False)["input_ids"])

    def sequence(self, text: Text) -> TokenSequence:
        return TokenSequence.of(self.prompt_ids(text), self.answer_ids(text))

    def sequences(self, turns: list[Text]) -> list[TokenSequence]:
        """As few as keep each answer behind exactly its own prompt. Turns share one if later prompts repeat them."""
        found: list[tuple[list[int], list[tuple[int, int]]]] = []
        for turn in reversed(turns):
            prompt = self.prompt_ids(turn)
            if (
                found
                and self.kind == "decoder"
                and (end := self._end_within(found[-1][0], found[-1][1][-1][0], prompt, turn))
            ):
                found[-1][1].append((len(prompt), end))
            else:
                ids = prompt + self.answer_ids(turn)
                found.append((ids, [(len(prompt), len(ids))]))
        return [TokenSequence.with_answers(ids, answers) for ids, answers in reversed(found)]

    def _end_within(self, later: list[int], limit: int, prompt: list[int], turn: Text) -> int | None:
        """Where the turn ends, if the first `limit` tokens of a later sequence start with all of it."""
        if later[: len(prompt)] != prompt or not (closing := self._boundaries.get(self._stop_of(turn))):
            return None
        whole = self.prompt_ids(Text(turn.prompt + turn.answer.removesuffix(closing) + closing, "", turn.chat))
        return len(whole) if len(prompt) < len(whole) <= limit and later[: len(whole)] == whole else None

    def decode(self, ids: list[int], *, after: list[int]) -> str:
        """The text that `ids` add to `after`. Decoded alone, they could lose a leading space."""
        if self.kind != "decoder":  # whose answers stand alone, and may start with a special token
            return self._decode(ids[1:] if after and ids[:1] == [self._bos] else ids)
        context = after[-8:]
        before, whole = self._decode(context), self._decode(context + ids)
        return whole[len(before) :] if whole.startswith(before) else self._decode(ids)

    def _encode_chat(self, text: str) -> list[int]:
        """A tokenizer cuts at its special tokens first. So what lies between two is encoded once, however often a
        system prompt, a list of tools or an earlier turn comes again."""
        parts = ["", *self._boundary.split(text), ""]
        ids: list[int] = []
        for stretch in map(self._stretch, parts[::2], parts[1::2], parts[2::2]):
            if stretch is None:
                return self.encode(text)
            ids += stretch
        return ids

    def _between(self, before: str, text: str, after: str) -> list[int] | None:
        """The tokens of `text` and `after`. None if the tokenizer does not cut where it was expected to."""
        ids = self.encode(before + text + after)
        if (before and self._boundaries.get(ids[0]) != before) or (after and self._boundaries.get(ids[-1]) != after):
            return None
        return ids[bool(before) :]

    @cached_property
    def _boundaries(self) -> dict[int, str]:
        return {id_: token.content for id_, token in self.tokenizer.added_tokens_decoder.items()}

    @cached_property
    def _boundary(self) -> re.Pattern[str]:
        """Only the tokens that the template can print, as some tokenizers have thousands."""
        tokens = self.tokenizer.added_tokens_decoder.values()
        known = f"{self.template.source} {self.tokenizer.bos_token} {self.tokenizer.eos_token}"
        texts = [token.content for token in tokens if token.special and not token.normalized and token.content in known]
        return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")

    def _stop_of(self, text: Text) -> int:
        return self.stop_id(chat=text.chat) if text.stop is None else text.stop

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @cached_property
    def _around(self) -> list[int]:
        """A word with the special tokens that the tokenizer puts around it."""
        return self.encode("a", add_special_tokens=True)

    @cached_property
    def _adds_leading_space(self) -> bool:
        """SentencePiece starts every text with a space, which an answer must not gain."""
        word = self.encode("a")
        return self._decode(word + word) != 2 * self._decode(word)

    def _continuation(self, text: Text) -> list[int]:
        """Tokenise the answer behind something that does not merge with it, and take that off again."""
        for anchor in (*_ANCHORS, text.prompt):
            alone, joined = self.encode(anchor), self.encode(anchor + text.answer)
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        raise InputError(f"The tokenizer cannot write the answer {text.answer[:40]!r} apart from its prompt.")
