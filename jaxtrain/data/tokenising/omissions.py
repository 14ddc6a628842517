"""Finds what a row holds but its chat template does not print."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxtrain.data.raw.messages import REASONING
from jaxtrain.data.raw.records import Message, RowError
from jaxtrain.data.tokenising.marks import MARK, Marks, with_marked_text, with_name
from jaxtrain.data.tokenising.replies import RenderedChat
from jaxtrain.settings.data import Droppable

CALLS = "tool calls"
_NAMES, _ARGUMENTS = "the names of tool calls", "the arguments of tool calls"
# Fields that are meant for training, and that only a template which names them can print.
_RARE_FIELDS: dict[str, Droppable] = {
    "refusal": "messages",
    "tool_plan": "reasoning",
    "reasoning_details": "reasoning",
    "tool_responses": "tool_results",
    "audio": "media",
    "train_detail": "fields",
}
_BY_ROLE: dict[str, Droppable] = {"system": "system", "developer": "system", "tool": "tool_results"}
_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"\w+")


class Omission(NamedTuple):
    what: str
    kind: Droppable | None
    """None if nothing is lost that the model should see or learn."""
    message: int | None = None


def omissions(chat: RenderedChat) -> list[Omission]:
    """Each field is given a mark of its own, and the chat is rendered again to see which marks come out."""
    marks = Marks[Omission]()
    messages = [_marked(message, index, marks) for index, message in enumerate(chat.messages)]
    variables = dict(chat.variables)
    if variables.get("tools"):
        definitions = Omission("tool definitions", "tools")
        variables["tools"] = [with_name(tool, marks.new(definitions)) for tool in variables["tools"]]
    try:
        printed = chat.render(messages, variables=variables)
        found = _missing(marks.meanings, {mark.lower() for mark in MARK.findall(printed)})
    except RowError:  # A template that refuses the marked names must be reading them.
        found = []
    source = chat.template.source
    found += [
        Omission(f"the template argument {name[:40]}", "documents" if name == "documents" else None)
        for name in chat.variables
        if name != "tools" and name not in source
    ]
    found += [
        Omission(name, kind, index)
        for index, message in enumerate(chat.messages)
        for name, kind in _RARE_FIELDS.items()
        if name in message and message[name] not in ("", [], message["content"]) and name not in source
    ]
    return found + list(_cut_short(chat, set(found)))


def prints_reasoning(chat: RenderedChat, index: int) -> bool:
    """Whether the template prints this reply's reasoning in a chat that it ends."""
    start = 1 if chat.messages[0]["role"] == "system" else 0
    asked = [*chat.messages[:start], {"role": "user", "content": "?"}]
    try:
        return not any(
            each.kind == "reasoning" for each in omissions(chat.with_messages([*asked, chat.messages[index]]))
        )
    except RowError:
        return False


def _missing(marks: dict[str, Omission], printed: set[str]) -> list[Omission]:
    """A call counts as lost if neither its arguments nor its name, whose mark comes next, are printed."""
    found: list[Omission] = []
    earlier, was_printed = None, False
    for mark, omission in marks.items():
        if mark not in printed:
            if omission.what == _NAMES and not (earlier == _ARGUMENTS and was_printed):
                if earlier == _ARGUMENTS:
                    found.pop()
                omission = omission._replace(what=CALLS)
            found.append(omission)
        earlier, was_printed = omission.what, mark in printed
    return found


def _cut_short(chat: RenderedChat, lost: set[Omission]) -> Iterator[Omission]:
    """The messages whose last word is printed, but not all of the others."""
    position = 0
    for index, message in enumerate(chat.messages):
        content, whole = message["content"], _whole(message, index)
        if not isinstance(content, str) or whole in lost:
            continue
        # From the last message on, or a long chat would be searched once for each.
        if (end := _end_of(content, chat, position)) is not None:
            position = end
        elif not position or _end_of(content, chat, 0) is None:
            is_reasoning = "</think>" in content and message["role"] == "assistant"
            yield (
                Omission("reasoning", "reasoning", index)
                if is_reasoning
                else whole._replace(what=f"parts of {whole.what}")
            )


def _end_of(content: str, chat: RenderedChat, position: int) -> int | None:
    """Where the content's words end in the text, if all come in order. Trimming, indenting and escaping lose none."""
    text, limit = chat.text, position + _reach(content) if position else len(chat.text)
    if (start := text.find(content.strip(), position, limit)) >= 0:
        return start + len(content.strip())
    for word in _WORD.finditer(_THINK_TAG.sub(" ", content)):
        if (start := text.find(word[0], position, limit)) >= 0:
            position = start + len(word[0])
        elif word[0] not in chat.template.words:  # Such as /no_think, which the template takes for an order.
            return None
    return position


def _reach(content: str) -> int:
    """How far after the last message this one is looked for first. Escaping may lengthen it."""
    return (1 << 14) + 8 * len(content)


def _whole(message: Message, index: int) -> Omission:
    role = message["role"]
    return Omission(
        "tool results" if role == "tool" else f"{role[:20]} messages", _BY_ROLE.get(role, "messages"), index
    )


def _marked(message: Message, index: int, marks: Marks[Omission]) -> Message:
    marked, content = dict(message), message["content"]
    if isinstance(content, str):
        marked["content"] = with_marked_text(content, marks, _whole(message, index))
    else:
        marked["content"] = _with_mark(content, marks.new(_whole(message, index)))
    if isinstance(reasoning := message.get("reasoning_content"), str) and reasoning.strip():
        text = reasoning + marks.new(Omission("reasoning", "reasoning", index))
        marked |= {name: text for name in REASONING if name in message}
    if calls := message.get("tool_calls"):
        marked["tool_calls"] = [_marked_call(call, index, marks) for call in calls]
    return marked


def _marked_call(call: dict[str, Any], index: int, marks: Marks[Omission]) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": _marked_call(call["function"], index, marks)}
    if arguments := call.get("arguments"):
        call = call | {"arguments": _with_mark(arguments, marks.new(Omission(_ARGUMENTS, "tool_calls", index)))}
    return with_name(call, marks.new(Omission(_NAMES, "tool_calls", index)))


def _with_mark(value: Any, mark: str) -> Any:
    if isinstance(value, dict):
        return value | {mark: mark}
    return [*value, mark] if isinstance(value, list) else f"{value}{mark}"
