"""An instruction, perhaps an input, and the answer: Alpaca, Self-Instruct, and questions with their answers."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.data.chat_template import Text
from launcher.data.conversation import Conversation
from launcher.data.example import Example
from launcher.data.formats.base import TYPED, Format
from launcher.data.formats.chat import (
    MOST_MESSAGES,
    conversation_examples,
    conversation_text,
    read_tools,
    turn_examples,
)
from launcher.data.rows import Row, RowError

# Stanford Alpaca's two prompts, for tokenizers without a chat template.
WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.\n\n"
)
WITHOUT_INPUT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
)


class Alpaca(Format):
    name = "alpaca"
    columns = (
        ("instruction", "output"),
        ("instruction", "instances"),
        ("instruction", "response"),
        ("question", "answer"),
        ("question", "response"),
    )
    telling = columns[:1]

    @property
    def chat(self) -> bool:
        return not self.prompter.template.is_stand_in

    def examples(self, row: Row) -> Sequence[Example]:
        if (answer_column := self.nearest_columns(row)[1]) == "instances":
            if not (instances := row.objects("instances")):
                raise RowError(row.origin, '"instances" is empty. Add one, or remove the row.')
            common = {
                name: row.get(name) for name in ("instruction", "system", "history", "tools", "id", "task", "category")
            }
            return [example for one in instances for example in self.examples(Row(common | one.cells, row.origin))]
        answer, history = row.text(answer_column), self._history(row)
        earlier = [place for place, message in enumerate(history.messages) if message["role"] == "assistant"]
        conversation = history.with_answer(answer)
        if self.source.turns == "all":
            conversation = replace(conversation, supervised=[*earlier, *conversation.supervised])
        if self.chat:
            return conversation_examples(self.prompter, row, conversation)
        turns = [self._plain(row, conversation, place) for place in conversation.supervised]
        return turn_examples(self.prompter, row, turns, answer)

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        row = Row({"instruction": prompt}, TYPED) if isinstance(prompt, str) else prompt
        history = self._history(row)
        if self.chat:
            return conversation_text(self.prompter, row, history, answer)
        return self._plain(row, history.with_answer(answer or ""), len(history.messages))

    def _question(self, row: Row) -> tuple[str, str]:
        columns = self.nearest_columns(row)
        names = ("input",) if columns in self.telling else ("input", "context", "passage")
        return row.text(columns[0]), "\n\n".join(filter(None, map(row.optional_text, names)))

    def _history(self, row: Row) -> Conversation:
        """All that comes before the answer."""
        system, pairs = row.optional_text("system"), row.nested("history")
        if len(pairs) > MOST_MESSAGES / 2 or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise RowError(
                row.origin, f'"history" must be a list of up to {MOST_MESSAGES // 2} [question, answer] pairs.'
            )
        messages = [{"role": "system", "content": system}] if system else []
        for pair in pairs:
            texts = (row.as_text(cell, '"history"') for cell in pair)
            messages += [
                {"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)
            ]
        instruction, context = self._question(row)
        messages.append({"role": "user", "content": f"{instruction}\n\n{context}" if context else instruction})
        if (tools := read_tools(row)) and not self.chat:
            raise RowError(
                row.origin, 'only a chat template can express its tools. Set model.chat_template to "plain".'
            )
        return Conversation(messages, [], tools)

    def _plain(self, row: Row, conversation: Conversation, place: int) -> Text:
        instruction, context = self._question(row)
        system, prompt = "", WITH_INPUT if context else WITHOUT_INPUT
        for index, message in enumerate(conversation.messages[:place]):
            content = message["content"]
            if message["role"] == "system":
                system = f"{content}\n\n"
            elif message["role"] == "assistant":
                prompt += f"{content}{self.prompter.tokenizer.eos_token}\n\n"
            else:
                is_last = context and index == len(conversation.messages) - 2
                asked = f"{instruction}\n\n### Input:\n{context}" if is_last else content
                prompt += f"### Instruction:\n{asked}\n\n### Response:\n"
        return Text(system + prompt, conversation.messages[place]["content"])
