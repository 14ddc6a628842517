"""The forms that a row can take: which fields make each, and the records that they become."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jaxtrain.data.raw import id_rows, loss_marks, pairs
from jaxtrain.data.raw.examples import (
    ANSWERS,
    CHAT_FIELDS,
    PROMPTS,
    completing_field,
    read_chat,
    read_completion,
    string,
)
from jaxtrain.data.raw.loss_marks import EXAMPLE_WEIGHTS, LOSS_MASKS, OWN_WEIGHTS, TOKEN_WEIGHTS, VERDICTS, WEIGHTS
from jaxtrain.data.raw.messages import read_messages
from jaxtrain.data.raw.prompt_rows import read_prompt_row
from jaxtrain.data.raw.records import (
    Broken,
    Chat,
    FilePosition,
    Prompt,
    RawRecord,
    RawRow,
    ReadOptions,
    Remark,
    RowError,
    Text,
    Unused,
    shown,
)
from jaxtrain.objectives.objective import USUAL

ON_PAIRS = f"train.objective={USUAL['pairs']}"
IS_A_PAIR = f"a preference row, which only {ON_PAIRS} trains on (--objective {USUAL['pairs']} for prepare)."
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
STRUCTURED = (
    *("messages", "conversations", "conversation", "context_messages", "history", "tools", "functions", "documents"),
    *("chat_template_kwargs", "preferred_output", "non_preferred_output", "rejected_messages", "token_weights"),
    *("input_ids", "seq_lengths", "prompt_input_ids", *id_rows.BESIDE_IDS, *id_rows.PAIR_IDS),
)
"""The fields that never hold plain text."""
_MARKS = (*OWN_WEIGHTS, *WEIGHTS, *LOSS_MASKS)
_BESIDE_PAIRS = (*CHAT_FIELDS, *MEDIA, *_MARKS, *EXAMPLE_WEIGHTS)
_BESIDE_REPLIES = (*_BESIDE_PAIRS, *VERDICTS)
_CHECKED = frozenset((*_MARKS, *EXAMPLE_WEIGHTS, *VERDICTS, *MEDIA))


class Form(NamedTuple):
    fields: tuple[str, ...]
    read: Callable[[RawRow, tuple[str, ...], FilePosition], Sequence[RawRecord]]
    beside: tuple[str, ...]
    """The other fields that bear on it."""
    is_pair: bool = False

    def __str__(self) -> str:
        return " and ".join(self.fields)


def read_row(row: Any, place: FilePosition, options: ReadOptions) -> Sequence[RawRecord]:
    try:
        return _read_row(row, place, options)
    except RowError as error:
        return [Broken(place, str(error))]


def makes_a_row(names: Collection[str], options: ReadOptions) -> bool:
    is_prompt = options.rows == "prompts" and not set(PROMPTS).isdisjoint(names)
    return is_prompt or bool(_forms_among(tuple(names), options.text_field))


@functools.cache
def known_fields(text_field: str) -> frozenset[str]:
    """Every field that reading a row may look at."""
    return frozenset(name for form in _forms(text_field) for name in form.fields + form.beside).union(ANSWERS)


def unused_fields(row: RawRow, place: FilePosition, options: ReadOptions) -> list[Unused]:
    """Those that no form of this row reads."""
    forms = _forms_among(tuple(row), options.text_field)
    read = {name for form in forms for name in form.fields + form.beside}
    for form in (form for form in forms if form.read is read_chat):
        with contextlib.suppress(RowError):
            read.add(completing_field(row, form.fields[0], read_messages(row[form.fields[0]], "")) or "")
    return [Unused(place, name) for name in row if forms and name not in read]


def no_form(names: Collection[str], text_field: str) -> str:
    if held := _forms_among(tuple(names), text_field):
        return f"{' or '.join(held[0].fields)} is null. Give it a value, or remove the row."
    if "prompt" in names:
        return "a prompt with no completion, so there is nothing to train on. Add one, or set train.objective=grpo."
    return (
        f"no {text_field}, messages or input_ids among the fields {shown(list(names))}, nor another form of row. "
        "If one of them holds the text, name it with data.text_field (--text-field for prepare)."
    )


def _read_row(row: Any, place: FilePosition, options: ReadOptions) -> Sequence[RawRecord]:
    if not isinstance(row, dict):
        raise RowError(f'a row must be an object, as in {{"text": "..."}}, not {shown(row)}.')
    if options.rows == "prompts":
        return [read_prompt_row(row, options.text_field, place)]
    names = tuple(name for name, value in row.items() if value is not None)
    held = _forms_among(names, options.text_field)
    if not held:
        raise RowError(no_form(row, options.text_field))
    form = next((form for form in held if form.is_pair == (options.rows == "pairs")), None)
    if form is None and options.rows == "pairs":
        raise RowError(
            f"{ON_PAIRS} needs chosen and rejected, like any objective on pairs, but this row holds {held[0]}. "
            "Add them, or leave that setting out."
        )
    if form is None:
        raise RowError(IS_A_PAIR)
    remarks = [Remark(place, _choice(form, other, options.text_field)) for other in held if other is not form]
    has_ids, weight = form.fields == ("input_ids",), loss_marks.weight_of_row(row)
    if TOKEN_WEIGHTS in names and not has_ids:
        raise RowError(
            f"{TOKEN_WEIGHTS} marks single tokens, but the row has no input_ids. Add them, or remove the field."
        )
    if options.rows == "unpaired":
        if weight < 0 or TOKEN_WEIGHTS in names:
            raise RowError("an unpaired row's label gives its sign, so it takes only a loss_weight of 0 or more.")
        weight *= loss_marks.sign_of_verdict(row)
    for name in () if _CHECKED.isdisjoint(names) else _marks_among(names, form, held):
        if name in MEDIA:
            remarks += [Remark(place, f"warning: only text is trained on, not {name}", "media")] * bool(row[name])
        elif name in VERDICTS:
            if not (has_ids and name == "labels") and options.rows != "unpaired":
                loss_marks.check_verdict(row, name)
        elif name not in OWN_WEIGHTS and loss_marks.is_weighted_out(row, name, has_ids):
            return [Remark(place, f"left out, since {name} is 0")]
    records = form.read(row, form.fields, place)
    if form.read is read_chat and held[-1].is_pair and not _ends_in_reply(records[0]):  # It is the pair's prompt.
        raise RowError(IS_A_PAIR)
    if weight != 1:
        for record in (it for it in records if not isinstance(it, Remark | Broken | Prompt)):
            record.weight = record.weight * weight  # type: ignore[assignment]
    return [*records, *remarks] if remarks else records


def _ends_in_reply(chat: RawRecord) -> bool:
    return isinstance(chat, Chat) and [message["role"] for message in chat.messages[-1:]] == ["assistant"]


def _marks_among(names: tuple[str, ...], used: Form, held: list[Form]) -> list[str]:
    """A verdict on a reply also holds for a `text` that was made from it."""
    has_reply = used.fields != ("input_ids",) and any(VERDICTS[0] in form.beside for form in held)
    heeded = used.beside + VERDICTS * (has_reply and not used.is_pair)
    return [name for name in names if name in _CHECKED and name in heeded]


def _choice(used: Form, other: Form, text_field: str) -> str:
    said = f"{used} was used, not {other}"
    if other.is_pair and not used.is_pair:
        return f"{said}, which {ON_PAIRS} would use"
    return f"{said}, which data.text_field=unused would use" if used.fields == (text_field,) else said


@functools.cache
def _forms(text_field: str) -> tuple[Form, ...]:
    """A row that has several forms is read as the first that suits the objective."""
    text = Form((text_field,), lambda row, _, place: [Text(place, string(row, text_field))], _MARKS)
    ids = Form(
        ("input_ids",),
        lambda row, _, place: id_rows.read_ids(row, place),
        (*id_rows.BESIDE_IDS, *id_rows.OTHER_FIELDS, *OWN_WEIGHTS, *WEIGHTS, *EXAMPLE_WEIGHTS, "kto_tag"),
    )
    chats = [Form((name,), read_chat, _BESIDE_REPLIES) for name in ("messages", "conversations", "conversation")]
    completions = [
        Form(fields, read_completion, _BESIDE_REPLIES + PROMPTS)
        for fields in (
            *(("prompt", "completion"), ("prompt", "response")),
            *(("instruction", "output"), ("instruction", "response"), ("query", "response")),
        )
    ]
    pair = functools.partial(Form, beside=_BESIDE_PAIRS + PROMPTS, is_pair=True)
    return (
        *((ids, chats[0], text) if text_field == "text" else (text, ids, chats[0])),
        *chats[1:],
        *completions,
        pair(
            ("chosen_ids", "rejected_ids"),
            lambda row, _, place: [id_rows.read_id_pair(row, place)],
            beside=("prompt_ids", "prompt_input_ids", *PROMPTS, *_MARKS, *EXAMPLE_WEIGHTS),
        ),
        pair(("chosen", "rejected"), pairs.read_pair),
        pair(("preferred_output", "non_preferred_output"), pairs.read_openai_pair),
        pair(("messages", "rejected_messages"), pairs.read_rejected_beside),
        pair(("messages", "rejected_response"), pairs.read_rejected_beside),
        pair(("response", "rejected_response"), pairs.read_rejected_beside),
    )


@functools.lru_cache(256)
def _forms_among(names: tuple[str, ...], text_field: str) -> list[Form]:
    return [form for form in _forms(text_field) if all(name in names for name in form.fields)]
