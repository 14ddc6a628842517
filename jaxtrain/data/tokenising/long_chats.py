"""Finds a long chat's replies in linear time.

Finding one reply renders its whole chat. So a long chat is taken a few exchanges at a time, each time as a short chat
that holds them and what their rendering may depend on. What is found there is carried over to the long chat's text,
which must read the same around those replies.
"""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator

from jaxtrain.data.raw.records import Message, RowError
from jaxtrain.data.tokenising.marks import MARK, Marks, with_marked_text, with_name
from jaxtrain.data.tokenising.replies import RenderedChat, Span

EXCHANGES_AT_A_TIME = 4
# Up to here, the short chats would be no shorter than the chat.
FEWEST_EXCHANGES = 12
# Where the texts differ, the whole chat is rendered for each reply: some seconds at this length.
MOST_MESSAGES_AT_ONCE = 1000
_DIGITS = re.compile(r"(\d+)")


class _Unlike(Exception):
    """A short chat is not printed as that part of the long one is."""


def find_replies(chat: RenderedChat, indices: list[int]) -> list[Span]:
    """As `RenderedChat.replies`."""
    if len(chat.messages) <= FEWEST_EXCHANGES or chat.is_marked_enough(indices):
        return chat.replies(indices)
    exchanges = _exchanges(chat.messages)
    if len(exchanges) > FEWEST_EXCHANGES:
        with contextlib.suppress(_Unlike, RowError):
            return list(_in_parts(chat, set(indices), exchanges))
    if len(chat.messages) * len(indices) > MOST_MESSAGES_AT_ONCE**2 // 2:
        raise RowError(
            f"this chat's replies can only be found by rendering all of it for each, for which the limit is "
            f"{MOST_MESSAGES_AT_ONCE:,} messages. Split the chat, or put {{% generation %}} markers in the template."
        )
    return chat.replies(indices)


def _exchanges(messages: list[Message]) -> list[range]:
    """Each is some other messages and the assistant's that follow them."""
    is_reply = [message["role"] == "assistant" for message in messages]
    starts = [index for index in range(1, len(messages)) if is_reply[index - 1] and not is_reply[index]]
    return [range(start, stop) for start, stop in itertools.pairwise([0, *starts, len(messages)])]


def _in_parts(chat: RenderedChat, wanted: set[int], exchanges: list[range]) -> Iterator[Span]:
    last = len(exchanges) - 1
    # A turn is a user's exchange, and those of the tools that follow it.
    asked = (any(chat.messages[index]["role"] == "user" for index in each) for each in exchanges[1:])
    turns = [0, *itertools.compress(itertools.count(1), asked), last + 1]
    anchors = _anchors(chat, exchanges)
    for first in range(0, len(exchanges), EXCHANGES_AT_A_TIME):
        stop = min(first + EXCHANGES_AT_A_TIME, last + 1)
        replies = [index for each in exchanges[first:stop] for index in each if index in wanted]
        if not replies:
            continue
        needed = {0, last, *range(max(first - 1, 0), min(stop, last) + 1)}
        # Templates check that turns alternate, and some treat the last turn differently, so each keeps both its ends.
        places = {bisect.bisect_right(turns, each) for each in needed}
        kept = sorted(needed.union(*((turns[place - 1], turns[place] - 1) for place in places)))
        indices = [index for each in kept for index in exchanges[each]]
        short = chat.with_messages([chat.messages[index] for index in indices])
        edges = list(itertools.accumulate((len(exchanges[each]) for each in kept), initial=0))
        own = dict(zip(kept, _anchors(short, list(itertools.starmap(range, itertools.pairwise(edges)))), strict=True))
        here = _between(own.get(first - 1, 0), own.get(stop, len(short.text)))
        there = _between(anchors[first - 1] if first else 0, anchors[stop] if stop <= last else len(chat.text))
        found = short.replies([indices.index(index) for index in replies])
        yield from _carried_over(found, short.text, here, chat.text, there)


def _anchors(chat: RenderedChat, exchanges: list[range]) -> list[int | None]:
    """For each exchange, a place in the text that lies inside it: where the first of its marks comes out."""
    marks = Marks[int]()
    messages = list(chat.messages)
    for number, exchange in enumerate(exchanges):
        for index in exchange:
            message = messages[index]
            calls = [with_name(call, marks.new(number)) for call in message.get("tool_calls", ())]
            marked = (
                {"tool_calls": calls} if calls else {"content": with_marked_text(message["content"], marks, number)}
            )
            messages[index] = message | marked
    printed = chat.render(messages)
    if MARK.sub("", printed) != chat.text:
        raise _Unlike
    anchors: list[int | None] = [None] * len(exchanges)
    removed = 0
    for mark in MARK.finditer(printed):
        if anchors[number := marks.meanings[mark[0].lower()]] is None:
            anchors[number] = mark.start() - removed
        removed += len(mark[0])
    return anchors


def _between(start: int | None, stop: int | None) -> Span:
    if start is None or stop is None:
        raise _Unlike
    return start, stop


def _carried_over(spans: list[Span], short: str, here: Span, long: str, there: Span) -> Iterator[Span]:
    """From one text's stretch to the other's. They may differ in numbers, since templates count turns and calls."""
    parts, others = (_DIGITS.split(text[start:stop]) for text, (start, stop) in ((short, here), (long, there)))
    if parts[0::2] != others[0::2] or any(start < here[0] or stop > here[1] for start, stop in spans):
        raise _Unlike
    starts = list(itertools.accumulate(map(len, parts), initial=here[0]))
    other_starts = list(itertools.accumulate(map(len, others), initial=there[0]))

    def moved(position: int) -> int:
        part = bisect.bisect_right(starts, position) - 1
        return other_starts[part] + position - starts[part]

    return ((moved(start), moved(stop)) for start, stop in spans)
