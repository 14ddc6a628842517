"""Turns a batch of records into the arrays that a store appends."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.raw.records import (
    NO_LOSS,
    AnswerPair,
    Broken,
    Chat,
    ChatText,
    Completion,
    Ids,
    RawRecord,
    Remark,
    RowError,
    Text,
)
from jaxtrain.data.store.writer import Encoded
from jaxtrain.data.tokenising.tokenizer import TAIL_TOKENS, Tokenizer
from jaxtrain.errors import InputError

_NOTHING = np.empty(0, np.int32)
_KINDS: dict[type, str] = {Text: "text", Completion: "completion", ChatText: "chat", Ids: "ids", AnswerPair: "pair"}


class _Document(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None = None
    remarks: Sequence[Remark] = ()


def with_chats_rendered(records: Sequence[RawRecord], tokenizer: Tokenizer) -> list[RawRecord]:
    """For the main thread: a template gains nothing from another, and could not be interrupted there."""
    return [_rendered(record, tokenizer) if Chat in map(type, _sides(record)) else record for record in records]


def _rendered(record: RawRecord, tokenizer: Tokenizer) -> RawRecord:
    from jaxtrain.data.tokenising.chat_text import chat_text  # Text needs no Jinja.

    try:
        sides = [chat_text(side, tokenizer) for side in _sides(record)]
    except RowError as error:
        return Broken(record.place, str(error))
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from None
    return AnswerPair(record.place, *sides, weight=record.weight) if isinstance(record, AnswerPair) else sides[0]


def encode_records(records: Sequence[RawRecord], tokenizer: Tokenizer) -> Encoded:
    """Takes chats as rendered. A row that cannot be encoded joins those that could not be read, in `broken`."""
    kept = [record for record in records if not _is_empty(record)]
    sides = [side for record in kept for side in _sides(record)]
    done = {kind: iter(_encode(kind, [side for side in sides if type(side) is kind], tokenizer)) for kind in _ENCODERS}
    documents: list[_Document] = []
    owners: list[Any] = []
    remarks: list[Remark] = []
    broken: list[Broken] = []
    for record in kept:
        if isinstance(record, Broken):
            broken.append(record)
            continue
        if isinstance(record, Remark):
            remarks.append(record)
            continue
        results = [next(done[type(side)]) for side in _sides(record)]
        if isinstance(record, AnswerPair):
            results = _as_pair(record, results)
        if failures := [result for result in results if isinstance(result, str)]:
            broken.append(Broken(record.place, failures[0]))
            continue
        documents += results
        owners += [record] * len(results)
        if said := [remark for result in results for remark in result.remarks]:
            remarks += {remark.text: remark for remark in said}.values()
    labels = None
    if any(each.labels is not None for each in documents):
        labels = np.concatenate(
            [each.ids if each.labels is None else each.labels for each in documents], dtype=np.int32
        )
    weights = None
    if any(isinstance(owner.weight, np.ndarray) or owner.weight != 1 for owner in owners):
        by_token = (np.broadcast_to(owner.weight, len(it.ids)) for owner, it in zip(owners, documents, strict=True))
        weights = np.concatenate(list(by_token), dtype=np.float32)
    return Encoded(
        tokens=np.concatenate([_NOTHING, *(each.ids for each in documents)], dtype=np.int32),
        labels=labels,
        weights=weights,
        stops=np.cumsum([len(each.ids) for each in documents], dtype=np.int64),
        closes=np.array([getattr(record, "closes", True) for record in owners], bool),
        places=[record.place for record in owners],
        kinds={_KINDS[type(each)] for owner in owners for each in (owner, *_sides(owner))},
        empty=len(records) - len(kept),
        remarks=remarks,
        broken=broken,
    )


def _sides(record: RawRecord) -> tuple[Any, ...]:
    return (record.chosen, record.rejected) if isinstance(record, AnswerPair) else (record,)


def _is_empty(record: RawRecord) -> bool:
    if isinstance(record, Text):
        return not record.text and record.opens and record.closes
    if isinstance(record, Completion):
        return not (record.prompt or record.completion)
    return isinstance(record, Ids) and not len(record.ids)


def _encode(kind: type, records: list[Any], tokenizer: Tokenizer) -> list[Any]:
    """For each record its `_Document`, or why there is none."""
    try:
        return _ENCODERS[kind](records, tokenizer) if records else []
    except RowError as error:
        if len(records) == 1:
            return [str(error)]
        return [result for record in records for result in _encode(kind, [record], tokenizer)]
    except InputError as error:
        raise InputError(f"{records[0].place}: {error}") from None


def _as_pair(pair: AnswerPair, sides: list[Any]) -> list[Any]:
    if any(isinstance(side, str) for side in sides):
        return sides
    if isinstance(pair.chosen, Completion):
        # A token may join the prompt's end to one answer only. Both must be scored from the same place on.
        first = min(int(np.argmax(side.labels != NO_LOSS)) for side in sides)
        sides = [side._replace(labels=_labels_from(side.ids, first)) for side in sides]
    if not all((side.labels[1:] != NO_LOSS).any() for side in sides):
        return ["chosen or rejected has no token to train on. Give each some text."]
    return sides


def _labels_from(ids: np.ndarray, first: int) -> np.ndarray:
    labels = ids.astype(np.int32)
    labels[:first] = NO_LOSS
    return labels


class _Frame:
    """Gives a document one start and one end token. A text made with a chat template spells out its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._start, self._eos = tokenizer, tokenizer.start_ids, tokenizer.eos_id
        self._start_array = np.array(self._start, np.int32)
        self._end_array = np.array([] if self._eos is None else [self._eos], np.int32)

    def __call__(self, ids: np.ndarray, opens: bool = True, closes: bool = True) -> np.ndarray:
        start, end = self._start_array if opens else _NOTHING, self._end_array if closes else _NOTHING
        while len(start) and ids[: len(start)].tolist() == self._start:
            ids = ids[len(start) :]
        if (
            closes
            and self._eos in (tail := ids[-TAIL_TOKENS:].tolist())
            and self._tokenizer.closing_id(tail) == self._eos
        ):
            end = _NOTHING
            while ids[-2:].tolist() == [self._eos] * 2:
                ids = ids[:-1]
        return np.concatenate((start, ids, end))


def _encode_texts(texts: list[Text], tokenizer: Tokenizer) -> list[_Document]:
    frame = _Frame(tokenizer)
    encoded = tokenizer.encode_texts([text.text for text in texts], [not text.opens for text in texts])
    framed = (frame(ids, text.opens, text.closes) for text, ids in zip(texts, encoded, strict=True))
    return [
        _Document(ids, None if text.has_loss else _labels_from(ids, len(ids)))
        for text, ids in zip(texts, framed, strict=True)
    ]


def _encode_completions(rows: list[Completion], tokenizer: Tokenizer) -> list[_Document]:
    """As in TRL, the completion begins where the whole text's tokens stop being those of the prompt alone."""
    frame, documents = _Frame(tokenizer), []
    bos = tokenizer.bos_token
    texts = [text for row in rows for text in (row.prompt, _joined(row, bos))]
    encoded = tokenizer.encode_texts(texts, [not row.opens for row in rows for _ in range(2)])
    for row, prompt, whole in zip(rows, encoded[0::2], encoded[1::2], strict=True):
        prompt, whole = frame(prompt, row.opens, closes=False), frame(whole, row.opens, row.closes)
        differs = np.append(prompt[: len(whole)] != whole[: len(prompt)], True)
        documents.append(_Document(whole, _labels_from(whole, int(differs.argmax()))))
    return documents


def _joined(row: Completion, bos: str) -> str:
    """A completion that was templated apart from its prompt has a start token of its own."""
    return row.prompt + (row.completion.removeprefix(bos) if row.prompt and row.completion != bos else row.completion)


def _encode_chats(chats: list[ChatText], tokenizer: Tokenizer) -> list[_Document]:
    """The template alone supplies the special tokens, as in `transformers`."""
    encoded = tokenizer.encode_marked([chat.text for chat in chats], [chat.replies for chat in chats])
    return [
        _Document(ids, np.where(in_reply, ids, np.int32(NO_LOSS)), chat.remarks)
        for chat, (ids, in_reply) in zip(chats, encoded, strict=True)
    ]


_ENCODERS: dict[type, Any] = {
    Text: _encode_texts,
    Completion: _encode_completions,
    ChatText: _encode_chats,
    Ids: lambda rows, _: [_Document(row.ids, row.labels) for row in rows],
}
