"""The rows of a task: a prompt with `choices` and the right one among them, or with the exact `answer`."""

import string
from typing import Any, NamedTuple

from jaxtrain.data.raw.csv_rows import parsed_cell
from jaxtrain.data.raw.examples import PROMPTS
from jaxtrain.data.raw.records import Chat, Prompt, RawRow, RowError, checked_unicode, shown

_CHOICES = ("choices", "options", "endings")
_ANSWERS = ("answer", "answerkey", "label", "gold", "target")


class Question(NamedTuple):
    prompt: str | Chat
    texts: list[str]
    """The choices; or with no `right`, the answers that count."""
    right: int | None


def read_question(record: Prompt) -> Question:
    row = {name.lower(): value for name, value in record.row.items()}
    answer = next((row[name] for name in _ANSWERS if row.get(name) not in (None, "")), None)
    if answer is None:
        raise RowError(f'no answer among the fields of {shown(row)}. Write {{"prompt": "...", "answer": "..."}}.')
    if not (name := next((name for name in _CHOICES if row.get(name) not in (None, "")), None)):
        return Question(_prompt_of(record), _exact_answers(answer), None)
    listed = parsed_cell(row[name]) if isinstance(row[name], str) else row[name]
    # ARC and others give each choice a label of its own.
    texts, labels = (listed.get("text"), listed.get("label")) if isinstance(listed, dict) else (listed, None)
    if not (isinstance(texts, list) and len(texts) > 1 and all(isinstance(it, str) and it.strip() for it in texts)):
        raise RowError(f'{name} is {shown(listed)}. It must list two texts or more, as ["yes", "no"].')
    if isinstance(labels, list) and answer in labels[: len(texts)]:
        right = labels.index(answer)
    else:
        right = _index_of(answer, texts, is_cell=isinstance(row[name], str))
    return Question(_prompt_of(record), list(map(checked_unicode, texts)), right)


def _prompt_of(record: Prompt) -> str | Chat:
    """A lone `question` is plain text here, as in lm-eval, so that a base model needs no chat template."""
    content = record.content
    if isinstance(content, str):
        return checked_unicode(content)
    if not isinstance(content, Chat):
        raise RowError("the prompt is given as ids, which cannot be joined to an answer. Give it as text.")
    is_plain = len(content.messages) == 1 and not _has_messages(record.row)
    return checked_unicode(content.messages[0]["content"]) if is_plain else content


def _has_messages(row: RawRow) -> bool:
    return any(isinstance(row.get(name), list) for name in PROMPTS)


def _exact_answers(answer: Any) -> list[str]:
    answers = answer if isinstance(answer, list) else [answer]
    texts = [str(it).strip() for it in answers if type(it) in (str, int, float)]
    if not texts or len(texts) < len(answers) or not all(texts) or any("\n" in it for it in texts):
        raise RowError(f"the answer is {shown(answer)}. It must be one line of text, or a list of those that count.")
    return list(map(checked_unicode, texts))


def _index_of(answer: Any, choices: list[str], is_cell: bool) -> int:
    """A number counts from 0. A text is a choice itself, or else its letter or number."""
    places = {str(index): index for index in range(len(choices))}
    if type(answer) is int and str(answer) in places:
        return answer
    if isinstance(answer, str):
        text, stripped = answer.strip(), [it.strip() for it in choices]
        places |= dict(zip(string.ascii_uppercase, range(len(choices)), strict=False))
        if text in stripped and is_cell and text.isdecimal() and places.get(text) not in (None, stripped.index(text)):
            raise RowError(f"the answer {text} could be a choice's text or its number. Give its letter, from A.")
        if text in stripped or text in places:
            return stripped.index(text) if text in stripped else places[text]
    raise RowError(
        f"the answer {shown(answer)} is none of the {len(choices)} choices. Give the right one's text, its letter "
        f"from A, or its number from 0 to {len(choices) - 1}."
    )
