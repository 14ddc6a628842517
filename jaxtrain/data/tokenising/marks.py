"""Marks in a chat's messages, which show where, and whether, the template prints them."""

import re
from typing import Any, Generic, TypeVar

Meaning = TypeVar("Meaning")
# Letters and digits, which no template trims or escapes. Some change their case.
MARK = re.compile(r"zq\d+qz", re.IGNORECASE)
_LAST_WORD = re.compile(r".*\w", re.DOTALL)
_TAG = re.compile(r"</?\w+>")


class Marks(Generic[Meaning]):
    def __init__(self) -> None:
        self.meanings: dict[str, Meaning] = {}

    def new(self, meaning: Meaning) -> str:
        self.meanings[mark := f"zq{len(self.meanings)}qz"] = meaning
        return mark


def with_marked_text(content: Any, marks: Marks[Meaning], meaning: Meaning) -> Any:
    """The mark follows the last word, since templates test how a text begins and ends. One with no word gets none."""
    # A template may spell tags, such as the bounds of reasoning, in its own way.
    last = isinstance(content, str) and _LAST_WORD.match(_TAG.sub(lambda tag: " " * len(tag[0]), content))
    return content[: last.end()] + marks.new(meaning) + content[last.end() :] if last else content


def with_name(call: dict[str, Any], suffix: str) -> dict[str, Any]:
    """A tool, or a call of one, with a longer name."""
    if isinstance(call.get("function"), dict):
        return call | {"function": with_name(call["function"], suffix)}
    return call | {"name": f"{call.get('name', '')}{suffix}"}
