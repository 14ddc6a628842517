"""Tokenises files of prompts. They stay in memory with their rows, so no token store holds them."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxtrain.data.raw.data_file import RAW_FORMATS, DataFile
from jaxtrain.data.raw.examples import chat_of
from jaxtrain.data.raw.readers import read_records
from jaxtrain.data.raw.records import Broken, Chat, FilePosition, Prompt, RawRow, ReadOptions, RowError, checked_unicode
from jaxtrain.data.tokenising.chat_text import prompt_text
from jaxtrain.data.tokenising.tokenizer import Tokenizer
from jaxtrain.errors import InputError

MOST_PROMPTS = 1_000_000


@dataclasses.dataclass(frozen=True)
class EncodedPrompt:
    place: FilePosition
    ids: np.ndarray
    row: RawRow
    is_chat: bool


def read_prompts(
    files: Sequence[DataFile], tokenizer: Tokenizer, options: ReadOptions, chat: bool = False, system: str | None = None
) -> tuple[list[EncodedPrompt], list[Broken]]:
    """And the rows that `bad_rows` let it leave out. With `chat`, bare text is a user's message.

    `system` opens the chats that have no such message.
    """
    prompts, skipped = [], []
    for record in itertools.chain.from_iterable(prompt_records(file, options) for file in files):
        try:
            if isinstance(record, Broken):
                raise RowError(record.cause)
            prompts.append(_encoded(_as_chat(record, system) if chat else record, tokenizer))
        except InputError as error:
            if options.bad_rows != "skip" or not isinstance(error, RowError):
                raise InputError(f"{record.place}: {error}") from None
            skipped.append(Broken(record.place, str(error)))
        if len(prompts) > MOST_PROMPTS:
            raise InputError(f"{record.place}: over {MOST_PROMPTS:,} prompts, which is the limit. Split the data.")
    if not prompts:
        raise InputError(f'{files[0].path} holds no prompt. It needs rows such as {{"prompt": "..."}}.')
    return prompts, skipped


def prompt_records(source: DataFile, options: ReadOptions) -> Iterator[Prompt | Broken]:
    if source.format not in RAW_FORMATS:
        raise InputError(f"{source.path} holds tokens, not prompts. Name the rows themselves, such as a .jsonl file.")
    with source.path.open("rb") as file:
        yield from (it for it in read_records(source, file, options) if isinstance(it, Prompt | Broken))


def _as_chat(prompt: Prompt, system: str | None) -> Prompt:
    content, place = prompt.content, prompt.place
    if isinstance(content, np.ndarray):
        raise RowError("the prompt is given as ids, so --chat and --system cannot apply. Leave them out.")
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content.messages
    return dataclasses.replace(prompt, content=chat_of(prompt.row | {"system": system}, messages, [], place))


def _encoded(prompt: Prompt, tokenizer: Tokenizer) -> EncodedPrompt:
    match prompt.content:
        case Chat() as chat:
            ids = tokenizer.encode_rendered(prompt_text(chat, tokenizer))
        case str() as text:
            ids = tokenizer.encode(checked_unicode(text))
        case given:
            ids = given.tolist()
    if not ids:
        raise RowError("the prompt has no token. Give a word or more.")
    return EncodedPrompt(prompt.place, np.array(ids, np.int32), prompt.row, isinstance(prompt.content, Chat))
