"""A conversation in the one form that chat templates take, whichever way it was written."""

from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, NamedTuple, Self

Message = dict[str, Any]
"""`role` and `content`, and perhaps `tool_calls`, `reasoning_content`, `name` and `tool_call_id`. Nothing is null."""
_CALL_ID = "call00000"  # Mistral's templates insist on nine letters or digits


class _MessageShape(NamedTuple):
    role: str
    has_text: bool
    thinks_aloud: bool
    has_reasoning: bool
    calls: int


class Mark(NamedTuple):
    text: str
    subject: str
    needed_by: int
    """The first supervised turn that has to read or write it."""
    in_answer: bool


def tool_call(name: str, arguments: dict[str, Any], id_: str | None = None) -> dict[str, Any]:
    return {**({"id": id_} if id_ else {}), "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    supervised: list[int]
    """The places of the assistant's messages that carry the loss."""
    tools: list[Any] | None = None

    def with_answer(self, answer: str) -> Self:
        messages = [*self.messages, {"role": "assistant", "content": answer}]
        return replace(self, messages=messages, supervised=[len(self.messages)])

    def shape(self) -> tuple[Any, ...]:
        """All that decides whether a template can express it."""
        shapes = tuple(
            (
                message["role"],
                bool(message["content"]),
                message["role"] == "assistant" and "</think>" in message["content"],
                "reasoning_content" in message,
                len(message.get("tool_calls", ())),
            )
            for message in self.messages
        )
        return shapes, tuple(self.supervised), bool(self.tools)

    @classmethod
    def marked(cls, shape: tuple[Any, ...]) -> tuple[Self, list[Mark]]:
        """One of that shape in which every text is a mark, and the marks that must not get lost."""
        shapes, supervised, has_tools = shape
        marks: list[Mark] = []

        def mark(subject: str, place: int, *, fleeting: bool = False) -> str:
            text, needed_by = f"zlmark{len(marks)}x", next((turn for turn in supervised if turn >= place), -1)
            # Templates drop reasoning from earlier turns by design.
            marks.append(Mark(text, subject, -1 if fleeting and needed_by != place else needed_by, needed_by == place))
            return text

        tools = None
        if has_tools:
            parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
            function = {"name": mark("tool definitions", -1), "description": "x", "parameters": parameters}
            tools = [{"type": "function", "function": function}]
        messages = []
        for place, own in enumerate(starmap(_MessageShape, shapes)):
            subject = "text beside a tool call" if own.calls else f"the {own.role} message at place {place + 1}"
            message: Message = {"role": own.role, "content": mark(subject, place) if own.has_text else ""}
            if own.thinks_aloud:
                message["content"] = (
                    f"<think>\n{mark('reasoning', place, fleeting=True)}\n</think>\n\n{message['content']}"
                )
            if own.has_reasoning:
                message["reasoning_content"] = message["thinking"] = mark("reasoning", place, fleeting=True)
            if own.calls:
                calls = [(mark("tool calls", place), mark("a tool call's arguments", place)) for _ in range(own.calls)]
                message["tool_calls"] = [tool_call(name, {"x": value}, _CALL_ID) for name, value in calls]
            if own.role == "tool":
                message |= {"tool_call_id": _CALL_ID, "name": "x"}
            messages.append(message)
        return cls(messages, list(supervised), tools), marks
