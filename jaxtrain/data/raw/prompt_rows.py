"""Rows that hold a question for the model to answer. Their other fields are kept, for a reward function to read."""

import numpy as np

from jaxtrain.data.raw import id_rows
from jaxtrain.data.raw.examples import PROMPTS, chat_of, first_filled, read_prompt
from jaxtrain.data.raw.records import Chat, FilePosition, Prompt, RawRow, RowError, shown

_IDS = ("prompt_ids", "prompt_input_ids", "input_ids")
_WHOLE_CHATS = ("messages", "conversations", "conversation")


def read_prompt_row(row: RawRow, field: str, place: FilePosition) -> Prompt:
    if not (name := first_filled(row, (field, *_IDS, *PROMPTS))):
        raise RowError(f'no {field} or messages among the filled fields of {shown(row)}. Write {{"{field}": "..."}}.')
    return Prompt(place, _content(row, name, place), row)


def _content(row: RawRow, name: str, place: FilePosition) -> str | Chat | np.ndarray:
    if name in _IDS:
        return id_rows.integers(row, name)
    if isinstance(prompt := read_prompt(row, name), str):
        return prompt
    if name in _WHOLE_CHATS and prompt and prompt[-1]["role"] == "assistant":  # That is the answer to be made.
        prompt = prompt[:-1]
    if not prompt or prompt[-1]["role"] == "assistant":
        raise RowError(f"{name} must end in a message for the assistant to answer, such as a user's.")
    return chat_of(row, prompt, [], place)
