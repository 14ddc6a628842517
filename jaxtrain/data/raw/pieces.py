"""Where to cut a text: into pieces that take little memory to tokenise, or where it starts to differ from another."""

import bisect
import re
from collections.abc import Iterator, Sequence

# A prompt or a chat is cut only if it is longer than this, so that a cut inside a word is rare.
LONGEST_UNCUT = 1 << 18
# Tokenizers never join a word to the space after it, so a cut there changes no token.
_LAST_WORD_END = re.compile(r".*\w(?= \w)", re.DOTALL)
_LAST_LINE_END = re.compile(r".*\n(?=\S)", re.DOTALL)


def piece_spans(text: str, longest: int) -> Iterator[tuple[int, int]]:
    start = 0
    while len(text) - start > longest:
        limit = start + longest
        cut = _LAST_WORD_END.match(text, start, limit) or _LAST_LINE_END.match(text, start, limit)
        stop = cut.end() if cut else limit
        yield start, stop
        start = stop
    yield start, len(text)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common beginning of two texts or two lists."""
    if first[: len(second)] == second:
        return len(second)
    return bisect.bisect_left(range(1, len(second) + 1), True, key=lambda length: first[:length] != second[:length])
