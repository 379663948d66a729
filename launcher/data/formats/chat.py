"""Conversations, as OpenAI, ShareGPT and TRL write them."""

import json
from dataclasses import replace
from typing import Any

from launcher.data.chat_template import ChatError, Text
from launcher.data.conversation import Conversation, Message, tool_call
from launcher.data.example import Example
from launcher.data.formats.base import TYPED, Format, notes_of
from launcher.data.prompter import Prompter
from launcher.data.rows import Row, RowError, check_text
from launcher.spec.data import plain

MOST_MESSAGES = 2000  # each turn's prompt is rendered anew
_CALL = "function_call"
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")


class Chat(Format):
    name = "chat"
    columns = (("messages",), ("conversations",), ("conversation",), ("prompt", "completion"))

    @classmethod
    def claims(cls, row: Row) -> bool:
        return cls.columns_of(row) != cls.columns[-1] or isinstance(row.get("prompt"), list)

    @property
    def chat(self) -> bool:
        return True

    def examples(self, row: Row) -> list[Example]:
        *before, last = self.nearest_columns(row)
        row.require(last)
        history = [message for column in before for message in row.objects(column)]
        conversation = read_conversation(row, history, row.objects(last))
        if not conversation.supervised:
            raise RowError(row.origin, "it has no assistant turn to learn from. Add one, or remove the row.")
        if self.source.turns == "last":
            conversation = replace(conversation, supervised=conversation.supervised[-1:])
        return conversation_examples(self.prompter, row, conversation)

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        row = Row({"messages": [{"role": "user", "content": prompt}]}, TYPED) if isinstance(prompt, str) else prompt
        if not any(row.has(group) for group in self.columns[:-1]) and isinstance(row.get("prompt"), str):
            return self.text(row.text("prompt"), answer)
        row.require(column := self.nearest_columns(row)[0])
        conversation = read_conversation(row, row.objects(column), [])
        if conversation.messages and conversation.messages[-1]["role"] == "assistant":  # a row like those trained on
            conversation = replace(conversation, messages=conversation.messages[:-1])
        return conversation_text(self.prompter, row, conversation, answer)


def _explained(row: Row, error: ChatError) -> RowError:
    return RowError(row.origin, f'{error}. Mend the row, or set model.chat_template to a Jinja file or to "chatml".')


def conversation_text(prompter: Prompter, row: Row, history: Conversation, answer: str | None) -> Text:
    template = prompter.template
    try:
        return template.prompt(history) if answer is None else template.turns(history.with_answer(answer))[0]
    except ChatError as error:
        raise _explained(row, error) from None


def conversation_turns(prompter: Prompter, row: Row, conversation: Conversation) -> list[Text]:
    try:
        turns = prompter.template.turns(conversation)
    except ChatError as error:
        raise _explained(row, error) from None
    if not turns[-1].prompt.isascii() or not turns[-1].answer.isascii():
        check_text(turns[-1].prompt + turns[-1].answer, "a tool or a call", row.origin)
    return turns


def conversation_examples(prompter: Prompter, row: Row, conversation: Conversation) -> list[Example]:
    turns = conversation_turns(prompter, row, conversation)
    last = conversation.messages[conversation.supervised[-1]]
    return turn_examples(prompter, row, turns, last["content"] if len(last) == 2 else turns[-1].answer)


def turn_examples(prompter: Prompter, row: Row, turns: list[Text], reference: str) -> list[Example]:
    """Only the last turn's answer is generated when they are scored."""
    sequences, notes = prompter.sequences(turns), notes_of(row, reference)
    return [
        Example((sequence,), row.origin, notes if sequence is sequences[-1] else {"references": []}, follows=index > 0)
        for index, sequence in enumerate(sequences)
    ]


def read_conversation(row: Row, history: list[Row], rest: list[Row]) -> Conversation:
    """The assistant's turns in `rest` are supervised, unless their weight is 0."""
    if len(history) + len(rest) > MOST_MESSAGES:
        raise RowError(row.origin, f"it has more than {MOST_MESSAGES:,} messages. Split the conversation.")
    messages: list[Message] = []
    supervised = []
    system = row.optional_text("system")
    for place, item in enumerate([*history, *rest]):
        message, weighed = _message(item, place + 1)
        if place == 0 and system and message != {"role": "system", "content": system}:
            if message["role"] == "system":
                raise RowError(row.origin, 'it has both a "system" column and another system message. Keep one.')
            messages.append({"role": "system", "content": system})
        if message["role"] == "assistant" and weighed and place >= len(history):
            supervised.append(len(messages))
        messages.append(message)
    _link_results(messages)
    return Conversation(messages, supervised, read_tools(row))


def read_tools(row: Row) -> list[Any] | None:
    return [_tool(tool) for column in ("tools", "functions") if row.get(column) for tool in row.objects(column)] or None


def _message(item: Row, place: int) -> tuple[Message, bool]:
    """The message, and whether it may carry the loss."""
    if len(cells := item.cells) == 2:  # most are this simple
        written, text = cells.get("role", cells.get("from")), cells.get("content", cells.get("value"))
        if type(written) is type(text) is str and (role := ROLES.get(written, _CALL)) != _CALL and text.isascii():
            return {"role": role, "content": text}, True
    role_key, content_key = ("role", "content") if item.has(["role"]) or not item.has(["from"]) else ("from", "value")
    if not (role := ROLES.get(plain(written := item.text(role_key)), "")):
        raise RowError(item.origin, f'message {place} has the role "{written}". Use system, user, assistant or tool.')
    cell = item.get(content_key)
    calls: Any = item.get(_CALL) or item.get("tool_calls")
    if role == _CALL:
        role, calls, cell = "assistant", item.require(content_key), None
    calls = item.parsed(calls, f"the tool call in message {place}")
    if cell is None and not calls:
        item.require(content_key)
    message: Message = {"role": role, "content": _content(item, cell, role, place)}
    if calls:
        message["tool_calls"] = [_call(item, call, place) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next(filter(None, map(item.optional_text, _REASONING)), None):
        message["reasoning_content"] = message["thinking"] = reasoning
    message |= {key: text for key in ("name", "tool_call_id") if (text := item.optional_text(key))}
    if not any(map(item.optional_text, ["weight"])) or item.matches("weight", [1, True]):
        return message, True
    if not item.matches("weight", [0, False]):
        raise RowError(item.origin, f"message {place} has the weight {item.text('weight')}. Use 0 or 1.")
    return message, False


def _content(item: Row, cell: Any, role: str, place: int) -> str:
    if cell is None:
        return ""
    if isinstance(cell, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in cell):
        return "".join(Row(part, item.origin).text("text") for part in cell)
    if role == "tool" and isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, list):
        raise RowError(item.origin, f"message {place} holds something other than text, such as an image. Remove it.")
    return item.as_text(cell, f"message {place}")


def _call(item: Row, call: Any, place: int) -> dict[str, Any]:
    call = item.parsed(call, f"the tool call in message {place}")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict):
        raise RowError(item.origin, f'a tool call in message {place} must be an object with "name" and "arguments".')
    written = next((function[key] for key in ("arguments", "parameters", "args", "input") if key in function), None)
    if written is None and (others := function.keys() - {"name", "id", "type", "arguments"}):
        raise RowError(item.origin, f'a tool call in message {place} has "{min(others)}". Call that "arguments".')
    arguments = item.parsed(written, f'"arguments" in message {place}')
    if not isinstance(arguments, dict | None):
        raise RowError(item.origin, f'"arguments" in message {place} must be an object.')
    return tool_call(Row(function, item.origin).text("name"), arguments or {}, call.get("id"))


def _tool(tool: Row) -> dict[str, Any]:
    """ShareGPT and OpenAI's older files list bare functions."""
    if tool.has(["function"]):
        return tool.cells
    tool.require("name")
    return {"type": "function", "function": {key: item for key, item in tool.cells.items() if key != "type"}}


def _link_results(messages: list[Message]) -> None:
    """Some templates need each call to have an id, and each result to name its call."""
    waiting: list[dict[str, Any]] = []
    for place, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for index, call in enumerate(waiting):
                call.setdefault("id", f"c{place:04}n{index:03}")
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
