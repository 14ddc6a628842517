"""What labels say of where replies end: the tokens that end one, and those from which one goes on."""

import contextlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jaxtrain.data.raw.messages import read_messages
from jaxtrain.data.raw.records import NO_LOSS, Chat, FilePosition
from jaxtrain.data.tokenising.tokenizer import TAIL_TOKENS, Tokenizer
from jaxtrain.errors import InputError

_CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_SAMPLE_REPLIES = (
    {"content": "b", "reasoning_content": "a"},
    {"content": "<think>a</think>b"},
    {"content": "", "reasoning_content": "a", "tool_calls": [_CALL]},
)


def ending(labels: np.ndarray, tokenizer: Tokenizer) -> set[int]:
    """The added tokens that come last before a gap in the labels, white space aside."""
    padded = np.concatenate([[NO_LOSS] * TAIL_TOKENS, labels])
    last = np.flatnonzero((padded[:-1] >= 0) & (padded[1:] < 0))
    tails = np.unique(padded[last[:, None] + np.arange(1 - TAIL_TOKENS, 1)], axis=0).tolist()
    closing = (tokenizer.closing_id([token for token in tail if token >= 0]) for tail in tails)
    return {token for token in closing if token is not None}


def going_on(labels: np.ndarray, among: Collection[int], tokenizer: Tokenizer) -> set[int]:
    """Those of the tokens that more than white space follows before the next gap in the labels."""
    labels = np.append(labels, NO_LOSS)
    places = np.flatnonzero(np.isin(labels, list(among)))
    tokens, found = labels[places], set()
    while len(places):
        places = places + 1
        following = labels[places]
        spaces = [token for token in np.unique(following).tolist() if token >= 0 and tokenizer.is_space(token)]
        is_space = np.isin(following, spaces)
        found.update(tokens[(following >= 0) & ~is_space].tolist())
        places, tokens = places[is_space], tokens[is_space]
    return found


def inside_replies(tokenizer: Tokenizer) -> set[int]:
    """The added tokens from which the template's own replies go on, such as the one after the reasoning.

    A tuned model may reason though none of the tuning's chats did.
    """
    from jaxtrain.data.tokenising.chat_text import chat_text  # Text needs no Jinja.

    found: set[int] = set()
    for reply in _SAMPLE_REPLIES:
        messages = read_messages([{"role": "user", "content": "?"}, {"role": "assistant", **reply}], "")
        with contextlib.suppress(InputError):  # There is no template, or it takes no such reply.
            chat = chat_text(Chat(FilePosition(Path(), 0), messages, [1]), tokenizer)
            ((ids, in_reply),) = tokenizer.encode_marked([chat.text], [chat.replies])
            found |= going_on(np.where(in_reply, ids, NO_LOSS), tokenizer.added_ids, tokenizer)
    return found - set(tokenizer.turn_end_ids)
