"""A prompt with a chosen and a rejected answer."""

from dataclasses import replace

from launcher.data.chat_template import Text
from launcher.data.conversation import Conversation
from launcher.data.example import Example
from launcher.data.formats.alpaca import Alpaca
from launcher.data.formats.base import Format, notes_of
from launcher.data.formats.chat import conversation_turns, read_conversation
from launcher.data.rows import Row, RowError

ANSWERS = ("chosen", "rejected")
_HISTORIES = ("messages", "conversations", "prompt")


def _messages(row: Row, column: str) -> list[Row] | None:
    """None for text. A table holds messages as JSON."""
    cell = row.get(column)
    if isinstance(cell, dict):
        return [Row(cell, row.origin)]
    is_json = isinstance(cell, str) and cell.lstrip().startswith("[{") and ('"role"' in cell or '"from"' in cell)
    return row.objects(column) if isinstance(cell, list) or is_json else None


def _style(row: Row) -> str:
    """The format whose prompts it has."""
    if any(_messages(row, column) is not None for column in (*_HISTORIES, *ANSWERS)):
        return "chat"
    return "completion" if row.has(["prompt"]) else "alpaca"


class Preference(Format):
    name, objective = "preference", "dpo"
    columns = telling = (ANSWERS,)

    def form_for(self, first: Row) -> dict[str, str]:
        return {"format": _style(first)}

    def examples(self, row: Row) -> list[Example]:
        chosen, rejected = (self._text(row, column) for column in ANSWERS)
        if chosen.prompt != rejected.prompt:
            raise RowError(
                row.origin, '"chosen" and "rejected" differ before their last message. Give them one prompt.'
            )
        sequences = self.prompter.sequence(chosen), self.prompter.sequence(rejected)
        return [Example(sequences, row.origin, notes_of(row, chosen.answer))]

    def _text(self, row: Row, column: str) -> Text:
        match _style(row):
            case "completion":
                return Text(row.text("prompt"), row.text(column))
            case "alpaca":
                name = next((name for name in ("instruction", "question", "input") if row.has([name])), "instruction")
                asked = Row(row.cells | {name: None, "instruction": row.text(name)}, row.origin)
                return Alpaca(self.prompter, self.source).text(asked, row.text(column))
        return conversation_turns(self.prompter, row, self._conversation(row, column))[0]

    def _conversation(self, row: Row, column: str) -> Conversation:
        def written(role: str, name: str) -> list[Row]:
            return _messages(row, name) or [Row({"role": role, "content": row.text(name)}, row.origin)]

        own = written("assistant", column)
        # Some sets repeat the prompt in each answer.
        is_whole = read_conversation(row, own[:1], []).messages[-1]["role"] != "assistant"
        name = next((name for name in (*_HISTORIES, "question", "instruction") if row.get(name)), "prompt")
        conversation = read_conversation(row, [] if is_whole else written("user", name), own)
        if conversation.supervised[-1:] != [len(conversation.messages) - 1]:
            raise RowError(row.origin, f'"{column}" must end with an assistant\'s message.')
        return replace(conversation, supervised=conversation.supervised[-1:])
