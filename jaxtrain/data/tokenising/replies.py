"""Finds the assistant's replies in a rendered chat, by changing the messages and seeing what changes."""

import contextlib
import re
from typing import Any

from jaxtrain.data.raw.pieces import common_length
from jaxtrain.data.raw.records import Message, RowError
from jaxtrain.data.tokenising.chat import CLOSE, OPEN, STAND_IN, STAND_IN_REPLY, ChatTemplate, unmarked
from jaxtrain.data.tokenising.marks import with_name

Span = tuple[int, int]


class RenderedChat:
    def __init__(
        self, template: ChatTemplate, messages: list[Message], variables: dict[str, Any], null_content: bool = False
    ) -> None:
        """With `null_content`, the template gets None as the content of a message that holds only calls."""
        self.template, self.messages, self.variables = template, messages, variables
        self._null_content = null_content
        self._marked = template.render(self._spelled(messages), variables)
        self.text = unmarked(self._marked)

    def with_messages(self, messages: list[Message]) -> "RenderedChat":
        return RenderedChat(self.template, messages, self.variables, self._null_content)

    def render(self, messages: list[Message], prompting: bool = False, variables: dict[str, Any] | None = None) -> str:
        return unmarked(self.template.render(self._spelled(messages), variables or self.variables, prompting))

    def _spelled(self, messages: list[Message]) -> list[Message]:
        if not self._null_content:
            return messages
        return [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]

    def is_marked_enough(self, indices: list[int]) -> bool:
        """Whether the template's `generation` markers alone say where these replies are."""
        turns, marks = sum(message["role"] == "assistant" for message in self.messages), self._marked.count(OPEN)
        return marks > 0 and turns in (marks, len(indices))

    def replies(self, indices: list[int]) -> list[Span]:
        """Where these messages lie in the text, each with the token that ends its turn."""
        if OPEN not in self._marked:
            return [span for span in map(self._reply, indices) if span]
        marks = [mark.start() - count for count, mark in enumerate(re.finditer(f"[{OPEN}{CLOSE}]", self._marked))]
        spans = [
            span if self._holds_its_end(*span) else self._closed(*span)
            for span in zip(marks[0::2], marks[1::2], strict=False)
        ]
        turns = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        if indices == turns:
            return spans
        if len(spans) == len(turns):
            wanted = set(indices)
            return [span for span, index in zip(spans, turns, strict=True) if index in wanted]
        # The marks are not one to a message, so they cannot say which message each belongs to.
        found = [span for span in map(self._reply, indices) if span]
        shared = [(max(mark[0], span[0]), min(mark[1], span[1])) for mark in spans for span in found]
        return [(start, stop) for start, stop in shared if start < stop]

    def _holds_its_end(self, start: int, stop: int) -> bool:
        """Of a marked reply. A special token inside it, as around reasoning, is not its end."""
        closing = self.template.closing
        if closing and self.template.closes_replies and self.text.startswith(closing, stop):
            return False
        return bool(self.template.special.search(self.text, start, stop))

    def _reply(self, index: int) -> Span | None:
        """Swaps the reply for a stand-in.

        Comparing ever longer beginnings of the chat would fail on templates that write the last turn differently.
        """
        text, messages = self.text, self.messages
        if not messages[index].get("tool_calls"):
            swapped = [*messages[:index], STAND_IN_REPLY, *messages[index + 1 :]]
            before, found, after = self.render(swapped).partition(STAND_IN)
            if not found:
                return None
            if text.endswith(after) and text.startswith(before.rstrip()):
                start = self._from_prompt(index, common_length(text, before))
                return self._closed(start, max(start, len(text) - len(after)))
        return self._reply_in_place(index)

    def _reply_in_place(self, index: int) -> Span | None:
        """For a reply that other messages depend on, as results do on their calls: those after it are left off."""
        text, messages = self.text, self.messages
        stop = self._follow(messages[: index + 1], index)
        if stop is None:
            return None
        start = self._follow([*messages[:index], STAND_IN_REPLY], index - 1) if index else None
        if start is None:
            start = common_length(text, self.render([*messages[:index], STAND_IN_REPLY]))
        start = self._from_prompt(index, start)
        closing = self.template.closing or ""
        if closing.strip() and (last := text.rfind(closing, start, stop)) >= 0:
            return self._closed(start, last)
        ends = [token.end() for token in self.template.special.finditer(text, start, stop)]
        if ends and not text[ends[-1] : stop].strip():
            return start, ends[-1]
        return (start, stop) if closing and text.endswith(closing, 0, stop) else self._closed(start, stop)

    def _follow(self, beginning: list[Message], index: int, prompting: bool = False) -> int | None:
        """Where the text stops agreeing with a shorter chat's, both read from a place inside message `index` on."""
        shorter = self.render(beginning, prompting)
        if self.text.startswith(shorter):
            return len(shorter)
        for changed in _changes(self.messages[index]):
            with contextlib.suppress(RowError):
                here = common_length(
                    self.text, self.render([*self.messages[:index], changed, *self.messages[index + 1 :]])
                )
                there = common_length(
                    shorter, self.render([*beginning[:index], changed, *beginning[index + 1 :]], prompting)
                )
                if here < len(self.text) and there < len(shorter):
                    return self._before_cut_token(here + common_length(self.text[here:], shorter[there:]))
        return None

    def _before_cut_token(self, position: int) -> int:
        """Two special tokens often begin alike."""
        for token in self.template.special.finditer(self.text, max(0, position - 100), position + 100):
            if token.start(1) < position < token.end():
                return token.start(1)
        return position

    def _from_prompt(self, index: int, start: int) -> int:
        """Whatever the template puts between its prompt and the reply, the model has to write too."""
        if not index:
            return start
        earlier = self.messages[:index]
        prompt = self.render(earlier, prompting=True)
        if prompt != self.render(earlier) and (stop := self._follow(earlier, index - 1, prompting=True)) is not None:
            return min(start, stop)
        return start if prompt.endswith(" ") else len(self.text[:start].rstrip(" "))

    def _closed(self, start: int, stop: int) -> Span:
        """Extends a reply over what ends its turn, so that the model learns to stop."""
        text, eos, closing = self.text, self.template.eos_token, self.template.closing or ""
        if end_token := self.template.special.match(text, stop):
            stop = end_token.end()
            # Some templates close the reply with one token and the turn with another.
            return start, stop + len(eos) * text.startswith(eos, stop)
        return start, stop + len(closing) * text.startswith(closing, stop)


def _changes(message: Message) -> list[Message]:
    """The message with one small change each, the one that is likely to be printed last first."""
    calls = message.get("tool_calls", [])
    renamed = [
        message | {"tool_calls": [*calls[:at], with_name(call, STAND_IN), *calls[at + 1 :]]}
        for at, call in enumerate(calls)
    ]
    content = message["content"]
    return [
        *reversed(renamed),
        message | {"content": (content.rstrip() if isinstance(content, str) else "") + STAND_IN},
    ]
