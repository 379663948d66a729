"""A chat template: the prompt that it renders for each of the assistant's turns, and how it writes the answer."""

import json
import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from launcher.data.conversation import Conversation, Message
from launcher.errors import InputError

TEMPLATE_TOKENS = {"chatml": ("<|im_start|>", "<|im_end|>")}
# What stands before and after a role, what ends a turn, and what ends the assistant's.
_STYLES = {
    "chatml": "'<|im_start|>', '\\n', '<|im_end|>', '<|im_end|>'",
    "plain": "'### ', ':\\n', '\\n', eos_token",
}
_STAND_IN = "{#- The base model has no chat template. -#}"
_MARK = "zerolora-answer-mark"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# A method of a string, a search in anything but a message's keys, or a look at a message's text.
_READS_TEXT = re.compile(
    r"""\.(?!get\b|items\b)\w+\(|["']\s+(not\s+)?in\s+(?!(message|msg|m|call)\b(?![.\[]))|\|\s*(replace|regex)"""
    r"""|content["']?\]?\s*(\[|[=!]=|[<>]|(not\s+)?in\b|\|\s*(length|count|first|last))"""
)
_AWKWARD = (
    " Aa \"b\" 'c' \\ <d> & é 語 {{ e }}\n\n\tf\r\n  %s " * 300 + "."
)  # whatever escapes or cuts text changes this
_QUESTION = {"role": "user", "content": "?"}


class ChatError(Exception):
    """The chat template refused a conversation, or cannot express all of it."""


class Text(NamedTuple):
    """A prompt and its answer, without the token that ends the answer."""

    prompt: str
    answer: str = ""
    chat: bool = False
    """The prompt came from the chat template, so it already holds its special tokens."""
    stop: int | None = None
    """The token that ends this answer, if it is not the usual one. Some templates have one for tool calls."""


@dataclass(frozen=True)
class _Outline:
    """For a template that only appends, and never looks into a text: what it writes around the messages."""

    around: list[str]
    supervised: list[int]

    @classmethod
    def of(cls, whole: str, messages: list[Message], turns: dict[int, Text]) -> "_Outline | None":
        around, rest = [], whole
        for message in messages:
            before, found, rest = rest.partition(message["content"] or "\0")
            if not found:
                return None
            around.append(before)
        outline = cls([*around, rest], list(turns))
        return outline if outline.filled(messages) == (whole, list(turns.values())) else None

    def filled(self, messages: list[Message]) -> tuple[str, list[Text]]:
        text, turns = self.around[0], []
        for place, message in enumerate(messages):
            if place in self.supervised:
                turns.append(Text(text, message["content"], True))
            text += message["content"] + self.around[place + 1]
        return text, turns


def built_in_template(name: str, tokenizer: Any) -> str:
    starts = tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    settings = f"{{%- set before, after, end, stop = {_STYLES[name]} -%}}\n"
    return settings + "{{- bos_token -}}\n" * starts + Path(__file__).with_name("turns.jinja").read_text("utf-8")


class ChatTemplate:
    def __init__(self, tokenizer: Any, today: date | None) -> None:
        """`today` is the date that the template prints, so that the same row always gives the same tokens."""
        self._tokenizer, self._today = tokenizer, today
        self.source = tokenizer.chat_template or _STAND_IN + built_in_template("plain", tokenizer)
        self.is_stand_in = str(self.source).startswith(_STAND_IN)
        """The model has none of its own, so this one serves conversations and nothing else."""
        self._tried = lru_cache(1024)(self._try)

    def prompt(self, conversation: Conversation) -> Text:
        """For an answer after all of its messages."""
        self._checked(conversation.with_answer(_MARK))
        return Text(self._render(conversation.messages, conversation.tools, opening=True), chat=True)

    def turns(self, conversation: Conversation) -> list[Text]:
        """One for each supervised turn."""
        if (outline := self._checked(conversation)) and max(map(len, conversation.messages)) == 2:  # so no names
            messages = conversation.messages[: conversation.supervised[-1] + 1]
            whole, turns = outline.filled(messages)
            bare = all(message["content"] == message["content"].strip() for message in messages)
            if bare or whole == self._render(messages):  # many templates trim
                return turns
        return [self._turn(conversation, index) for index in conversation.supervised]

    def spoken(self, answer: str) -> str:
        """An answer without its reasoning, and without what the template writes before any answer."""
        answer = answer.rpartition("</think>")[2]
        return (answer.rpartition(self._opening)[2] if self._opening else answer).strip()

    @cached_property
    def _opening(self) -> str:
        return self.turns(Conversation([_QUESTION], []).with_answer(_MARK))[0].answer.partition(_MARK)[0].strip()

    def _checked(self, conversation: Conversation) -> "_Outline | None":
        if isinstance(found := self._tried(conversation.shape()), str):
            raise ChatError(f"the chat template cannot express {found}, which would be left out")
        return found

    def _try(self, shape: Any) -> "str | _Outline | None":
        """Render a conversation of that shape whose every text is a mark. Returns what got lost, if anything did."""
        sample, marks = Conversation.marked(shape)
        turns = {index: self._turn(sample, index) for index in sample.supervised}
        for mark in marks:
            if (turn := turns.get(mark.needed_by)) and mark.text not in (
                turn.answer if mark.in_answer else turn.prompt
            ):
                return mark.subject
        messages = sample.messages[: sample.supervised[-1] + 1]
        if sample.tools or any(len(message) > 2 for message in messages) or _READS_TEXT.search(self._without_tools):
            return None
        if not (outline := _Outline.of(self._render(messages), messages, turns)):
            return None
        awkward = [message | {"content": message["content"] + _AWKWARD} for message in messages]
        expected = [self._turn(Conversation(awkward, sample.supervised), index) for index in sample.supervised[-1:]]
        return outline if outline.filled(awkward)[1][-1:] == expected else None

    def _turn(self, conversation: Conversation, index: int) -> Text:
        messages, tools = conversation.messages, conversation.tools
        prompt, whole = self._render(messages[:index], tools, opening=True), self._render(messages[: index + 1], tools)
        written = whole[len(prompt) :] if whole.startswith(prompt) else self._written_apart(messages[index], prompt)
        tail, content = self.turn_end[1], messages[index]["content"]
        if "</think>" in content and not all(part.strip() in written for part in re.split("</?think>", content)):
            raise ChatError("the chat template cannot express reasoning in this form, which would be left out")
        if written.endswith(tail):
            return Text(prompt, written.removesuffix(tail), chat=True)
        last = next(((text, id_) for text, id_ in self._added.items() if written.rstrip().endswith(text)), None)
        if last and "tool_calls" in messages[index]:
            return Text(prompt, written.rstrip().removesuffix(last[0]), chat=True, stop=last[1])
        return Text(prompt, written, chat=True)

    def _written_apart(self, message: Message, prompt: str) -> str:
        """Some templates print the system text only in the last turn, and others open a fresh turn in their own way."""
        opening, whole = self._render([_QUESTION], opening=True), self._render([_QUESTION, message])
        if whole.startswith(opening):
            return whole[len(opening) :]
        before = self._render([_QUESTION, {"role": "assistant", "content": _MARK}]).rpartition(_MARK)[0]
        if "tool_calls" in message and whole.startswith(before):
            return whole[len(before) :]
        if "tool_calls" in message:
            raise ChatError("the chat template writes a tool call in a way that cannot follow its own prompt")
        answer, reasoning = message["content"], message.get("reasoning_content")
        if prompt.rstrip().endswith("<think>"):  # the prompt has opened the reasoning already
            thought = answer if reasoning is None else f"{reasoning}\n</think>\n\n{answer}"
            thought = thought if "</think>" in thought else f"\n</think>\n\n{thought}"
            answer = thought.removeprefix("<think>").lstrip("\n") if thought.startswith("<think>") else thought
        return str(answer) + self.turn_end[1]

    def _render(self, messages: list[Message], tools: list[Any] | None = None, *, opening: bool = False) -> str:
        try:
            # What apply_chat_template calls, without its search for the special tokens.
            rendered, _ = render_jinja_template(
                conversations=[messages],
                tools=tools,
                chat_template=self._with_tools if tools else self._without_tools,
                add_generation_prompt=opening,
                **self._special,
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise ChatError(f"the chat template fails on it: {error}") from None
        return str(rendered[0])

    def _dated(self, *names: str) -> str:
        """With its date written in: transformers lets no function be passed to a template."""
        source, today = self.source, self._today
        if isinstance(source, dict):
            source = next((source[name] for name in names if name in source), None)
            if source is None:
                raise InputError(
                    "The model has several chat templates, and none is its default. Set model.chat_template."
                )
        return _NOW.sub(lambda call: json.dumps(today.strftime(call[2])), source) if today else str(source)

    @cached_property
    def _without_tools(self) -> str:
        return self._dated("default")

    @cached_property
    def _with_tools(self) -> str:
        return self._dated("tool_use", "default")

    @cached_property
    def _special(self) -> dict[str, Any]:
        return dict(self._tokenizer.special_tokens_map)

    @cached_property
    def _added(self) -> dict[str, int]:
        tokens = self._tokenizer.added_tokens_decoder.items()
        return {token.content: id_ for id_, token in tokens if token.content.strip()}

    @cached_property
    def turn_end(self) -> tuple[int | None, str]:
        """The special token that closes an assistant's turn, if any, and the text that the stop token replaces."""
        try:
            whole = self._render([_QUESTION, {"role": "assistant", "content": _MARK}])
        except ChatError as error:
            raise InputError(
                f"A plain question and answer cannot be written: {error}. Set model.chat_template."
            ) from None
        if _MARK not in whole:
            raise InputError("The chat template leaves out the assistant's answer. Set model.chat_template.")
        tail = whole.rpartition(_MARK)[2]
        found = [(tail.find(text), id_) for text, id_ in self._added.items()]
        place, stop = min((entry for entry in found if entry[0] >= 0), default=(0, None))
        return stop, tail[place:]
