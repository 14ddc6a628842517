"""Preference pairs: a prompt, wherever the row has it, and two answers."""

import re
from typing import Any

from jaxtrain.data.raw.examples import (
    CHAT_FIELDS,
    JOINED,
    PROMPTS,
    Passage,
    answered,
    begins_with,
    chat_of,
    earlier_turns,
    first_filled,
    is_prose,
    lost_prompts,
    read_prompt,
    text_or_messages,
    texts_in,
)
from jaxtrain.data.raw.messages import read_messages, spells_messages
from jaxtrain.data.raw.pieces import common_length
from jaxtrain.data.raw.records import (
    AnswerPair,
    Completion,
    FilePosition,
    Message,
    RawRecord,
    RawRow,
    Remark,
    RowError,
    decoded,
    shown,
)

# What opens a user's turn in a chat that has been written out as text.
_SPEAKER = re.compile(
    r"\S>user\b|<[|｜]user[|｜]>|\[INST\]|^(### )?(human|user|instruction):", re.IGNORECASE | re.MULTILINE
)


def read_pair(row: RawRow, fields: tuple[str, ...], place: FilePosition) -> list[RawRecord]:
    chosen, rejected = (text_or_messages(row, name) for name in fields)
    return _pair_of(row, chosen, rejected, place, used=fields)


def read_rejected_beside(row: RawRow, fields: tuple[str, ...], place: FilePosition) -> list[RawRecord]:
    """ms-swift's: a row as for tuning, with another last answer or another whole chat."""
    chosen, rejected = (text_or_messages(row, name) for name in fields)
    if isinstance(chosen, list) and fields[1] == "rejected_response":
        rejected = chosen[:-1] + (
            [{"role": "assistant", "content": rejected}] if isinstance(rejected, str) else rejected
        )
    return _pair_of({name: row[name] for name in row if name not in fields}, chosen, rejected, place, used=fields)


def read_openai_pair(row: RawRow, fields: tuple[str, ...], place: FilePosition) -> list[RawRecord]:
    request = decoded(row.get("input"), "input")
    if not isinstance(request, dict) or "messages" not in request:
        raise RowError(f'input must look like {{"messages": [...]}}, not {shown(request)}.')
    prompt = read_messages(request["messages"], "input.messages")
    return [
        AnswerPair(place, *(chat_of(row | request, prompt, read_messages(row[name], name), place) for name in fields))
    ]


def _pair_of(
    row: RawRow, chosen: Passage, rejected: Passage, place: FilePosition, used: tuple[str, ...]
) -> list[RawRecord]:
    name = first_filled(row, PROMPTS)
    if isinstance(chosen, list) and isinstance(rejected, list) and (_asks(chosen) or _asks(rejected)):
        return [_of_whole_chats(row, name, chosen, rejected, place)]
    given = name or ("prompt" if row.get("prompt") is not None else None)
    prompt, remarks = read_prompt(row, given) if given else None, []
    if isinstance(prompt, list):
        prompt = _without_answer(prompt, chosen, rejected)
    if isinstance(chosen, str) and isinstance(rejected, str):
        length = len(chosen)
        prompt, chosen, rejected = _parted_texts(prompt, chosen, rejected)
        remarks = [Remark(place, JOINED)] if name and len(chosen) < length else []
    elif prompt is None:
        if isinstance(chosen, str) or isinstance(rejected, str):
            raise RowError("one of chosen and rejected is text and the other is messages. Write both alike.")
        prompt, chosen, rejected = _parted_chats(chosen, rejected)
    remarks += (
        lost_prompts(row, [prompt, chosen, rejected], place) if name else _other_prompts(row, used, prompt, place)
    )
    if isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str):
        return [AnswerPair(place, Completion(place, prompt, chosen), Completion(place, prompt, rejected)), *remarks]
    return [AnswerPair(place, answered(row, prompt, chosen, place), answered(row, prompt, rejected, place)), *remarks]


def _asks(side: list[Message]) -> bool:
    """Whether it begins with a question of its own, after any system message."""
    return next((message["role"] for message in side if message["role"] != "system"), None) == "user"


def _of_whole_chats(
    row: RawRow, name: str | None, chosen: list[Message], rejected: list[Message], place: FilePosition
) -> AnswerPair:
    """A prompt beside them mostly repeats their start. Only messages that come before that are taken from it."""
    shared, chosen, rejected = _parted_chats(chosen, rejected)
    prompt = read_messages(row[name], name) if name and _holds_messages(row[name]) else earlier_turns(row, shared)
    start = next((message for message in shared + chosen if message["role"] != "system"), None)
    lead = prompt[: prompt.index(start)] if start in prompt else prompt
    if lead[:1] == (shared + chosen)[:1]:
        lead = []
    return AnswerPair(place, *(chat_of(row, lead + shared, side, place) for side in (chosen, rejected)))


def _holds_messages(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, dict) or spells_messages(str(each)) for each in value)
    return isinstance(value, str) and spells_messages(value)


def _parted_chats(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], list[Message], list[Message]]:
    count = common_length(chosen[:-1], rejected[:-1])
    return chosen[:count], chosen[count:], rejected[count:]


def _parted_texts(prompt: Passage | None, chosen: str, rejected: str) -> tuple[Passage, str, str]:
    """The prompt and the two answers, without any repeat of it at their start."""
    shared = chosen[: common_length(chosen, rejected)].removesuffix(" ")
    question = prompt if isinstance(prompt, str) else ["", *texts_in(prompt)][-1]
    if prompt and begins_with(chosen, question) and begins_with(rejected, question):
        answers = [side[len(question) :] for side in (chosen, rejected)]
        chosen, rejected = answers if isinstance(prompt, str) else map(str.lstrip, answers)
    elif prompt is None or (
        prompt and _SPEAKER.search(shared) and (question.strip() in shared or not is_prose(question))
    ):
        return shared, chosen[len(shared) :], rejected[len(shared) :]
    return prompt, chosen, rejected


def _without_answer(prompt: list[Message], *sides: Passage) -> list[Message]:
    """A row that also serves for tuning has the chosen answer at the end of its messages."""
    is_answered = prompt and prompt[-1]["role"] == "assistant"
    return (
        prompt[:-1] if is_answered and any(side in (prompt[-1:], prompt[-1]["content"]) for side in sides) else prompt
    )


def _other_prompts(row: RawRow, used: tuple[str, ...], shared: Passage, place: FilePosition) -> list[Remark]:
    """Where the sides share little or nothing, a longer text in any other field is likely to be their prompt."""
    common = shared if isinstance(shared, str) else ""
    if _SPEAKER.search(common):
        return []
    remarks = [
        Remark(place, f"warning: the pair has no prompt, unless {name[:40]} is; if so, rename it to prompt", "fields")
        for name in row
        if name not in used + CHAT_FIELDS
        and any(is_prose(text) and len(text) > len(common) for text in texts_in(row[name]))
    ]
    if remarks or shared:
        return remarks
    if empty := next((name for name in PROMPTS if name in row), None):
        return [Remark(place, f"warning: the pair's {empty} is empty, so its answers have no question", "fields")]
    return [Remark(place, "the pair has no prompt, so its sides are scored as whole texts")]
