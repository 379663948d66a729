"""Turning prompts and answers into the tokens that the model sees at inference."""

import json
import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from launcher.errors import InputError
from launcher.files import json_digest

Message = dict[str, str]
_MARK = "zerolora-answer-mark"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ANCHORS = ("\n", "\t", "0", ".", "x")


class ChatError(Exception):
    """The chat template refused a conversation."""


@dataclass(frozen=True)
class Text:
    """A prompt and its answer, without the token that ends the answer."""

    prompt: str
    answer: str = ""
    chat: bool = False
    """The prompt came from the chat template, so it already holds its special tokens."""


class Prompter:
    def __init__(self, tokenizer: Any, today: date | None = None) -> None:
        """`today` is the date that the chat template prints, so that the same row always gives the same tokens."""
        self.tokenizer = tokenizer
        self._today = today

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @cached_property
    def digest(self) -> str:
        """Changes whenever the same text could give other tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else [type(self.tokenizer).__name__, self.tokenizer.get_vocab()]
        sample = self.tokenizer("A sample, in 2 parts.")["input_ids"]
        return json_digest(
            [rules, sample, self.tokenizer.chat_template, self.tokenizer.special_tokens_map, str(self._today)]
        )

    def chat(self, messages: list[Message], answer: str | None = None) -> Text:
        """The prompt as inference renders it, and the answer as the template writes it after that prompt."""
        prompt = self._render(messages, add_generation_prompt=True)
        if answer is None:
            return Text(prompt, chat=True)
        whole = self._render([*messages, {"role": "assistant", "content": answer}])
        if whole.startswith(prompt):
            return Text(prompt, whole[len(prompt) :].removesuffix(self._turn_end[1]), chat=True)
        # Some templates print the system text only in the last turn, and others open a fresh turn in their own way.
        return Text(prompt, self.chat(messages[-1:], answer).answer if len(messages) > 1 else answer, chat=True)

    def stop_id(self, *, chat: bool) -> int:
        """The token that ends an answer."""
        stop = self._turn_end[0] if chat else None
        if stop is None and self.tokenizer.eos_token_id is None:
            raise InputError("model.name: the tokenizer has no end token, so the model could never learn to stop.")
        return int(self.tokenizer.eos_token_id if stop is None else stop)

    def prompt_ids(self, texts: list[Text]) -> list[list[int]]:
        """All texts are of one kind: chat or not."""
        prompts = [text.prompt for text in texts]
        if texts[0].chat:
            return self._encode(prompts)
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        encoded = self._encode(prompts, add_special_tokens=True)
        # A tokenizer may add a start that the text has already, or close the text as if nothing were to follow.
        start = [bos, bos] if self._added[:1] == [bos] else None
        return [ids[int(ids[:2] == start) : -1 if self._added[-1:] == [eos] else None] for ids in encoded]

    def answer_ids(self, texts: list[Text]) -> list[list[int]]:
        """Each answer as it follows its prompt, closed by exactly one stop token."""
        stop, answers = self.stop_id(chat=texts[0].chat), [text.answer for text in texts]
        encoded = self._encode(answers)
        if self._adds_leading_space:
            encoded = [
                self._continuation(text) if text.prompt else ids for text, ids in zip(texts, encoded, strict=True)
            ]
        return [ids if ids[-1:] == [stop] else [*ids, stop] for ids in encoded]

    def decode(self, ids: list[int], *, after: list[int]) -> str:
        """The text that `ids` add to `after`. Decoded alone, they could lose a leading space."""
        context = after[-8:]
        before, whole = self._decode(context), self._decode(context + ids)
        return whole[len(before) :] if whole.startswith(before) else self._decode(ids)

    def _encode(self, texts: list[str], *, add_special_tokens: bool = False) -> list[list[int]]:
        encoded = self.tokenizer(
            texts, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
        )
        return list(encoded["input_ids"])

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _render(self, messages: list[Message], *, add_generation_prompt: bool = False) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=add_generation_prompt, chat_template=self._template
                )
            )
        except (TemplateError, TypeError) as error:
            raise ChatError(f"the chat template fails on it: {error}") from None

    @cached_property
    def _template(self) -> str:
        """With its date written in: transformers lets no function be passed to a template."""
        template, today = str(self.tokenizer.get_chat_template()), self._today
        return _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), template) if today else template

    @cached_property
    def _added(self) -> list[int]:
        """A word with the special tokens that the tokenizer puts around it."""
        return self._encode(["a"], add_special_tokens=True)[0]

    @cached_property
    def _adds_leading_space(self) -> bool:
        """SentencePiece starts every text with a space, which an answer must not gain."""
        word = self._encode(["a"])[0]
        return self._decode(word + word) != 2 * self._decode(word)

    def _continuation(self, text: Text) -> list[int]:
        """Tokenise the answer behind something that does not merge with it, and take that off again."""
        for anchor in (*_ANCHORS, text.prompt):
            alone, joined = self._encode([anchor, anchor + text.answer])
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        raise InputError(f"The tokenizer cannot write the answer {text.answer[:40]!r} apart from its prompt.")

    @cached_property
    def _turn_end(self) -> tuple[int | None, str]:
        """The special token that closes an assistant's turn, if any, and the text that the stop token replaces."""
        whole = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}])
        if _MARK not in whole:
            raise InputError("The chat template leaves out the assistant's answer. Set model.chat_template.")
        tail = whole.rpartition(_MARK)[2]
        tokens = self.tokenizer.added_tokens_decoder.items()
        found = [(tail.find(token.content), id_) for id_, token in tokens if token.content.strip()]
        place, stop = min((entry for entry in found if entry[0] >= 0), default=(0, None))
        return stop, tail[place:]
