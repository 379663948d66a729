"""Documents, cut into blocks in which every token is supervised."""

from functools import cached_property
from itertools import pairwise

from launcher.data.chat_template import Text
from launcher.data.containers.plain import Part
from launcher.data.example import Example, TokenSequence
from launcher.data.formats.base import Format
from launcher.data.rows import Row, RowError
from launcher.errors import InputError

# Beside one of these, the text is a prompt, and to train on it alone would leave the answer out.
_ANSWERS = ("label", "labels", "answer", "output", "completion", "response", "summary", "target", "question", "prompt")


class Documents(Format):
    name = "text"
    columns = (("text",),)
    limit_counts_examples = True

    @property
    def has_answers(self) -> bool:
        return False

    @classmethod
    def claims(cls, row: Row) -> bool:
        return not any(row.has([name]) for name in _ANSWERS)

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before any text."""
        return self.prompter.prompt_ids(Text(""))

    def examples(self, row: Row) -> list[Example]:
        if self.prompter.kind != "decoder":
            raise InputError(
                f"{self.source.location} is plain text, which only a decoder can learn. Give it prompts and answers."
            )
        if not (text := row.text("text")).strip():
            return []
        start, end = self._start, self.prompter.stop_id(chat=False)
        ids = self.prompter.prompt_ids(Text(text))[len(start) :]
        ids += [end] * (not isinstance(row, Part) and ids[-1:] != [end])
        if (room := self.limits.block_length - len(start)) < 1:
            raise RowError(row.origin, "a block has no room for text. Raise data.max_length.")
        cuts = [*range(0, len(ids), room), len(ids)]
        if not start and len(cuts) > 2 and cuts[-1] - cuts[-2] == 1:  # a lone token would have nothing to follow
            cuts[-2] -= 1
        blocks = (start + ids[first:stop] for first, stop in pairwise(cuts))
        return [
            Example((TokenSequence.of([], block),), row.origin, {"references": []})
            for block in blocks
            if len(block) > 1
        ]

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        return super().text(prompt.text("text") if isinstance(prompt, Row) and prompt.has(["text"]) else prompt, answer)
