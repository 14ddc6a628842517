"""Rows that are already tokenised."""

from typing import Any

import numpy as np

from jaxtrain.data.raw.examples import PROMPTS, first_filled
from jaxtrain.data.raw.loss_marks import EXAMPLE_WEIGHTS, LOSS_MASKS, TOKEN_WEIGHTS, WEIGHTS, numbers_in, weights_in
from jaxtrain.data.raw.records import LARGEST_ID, NO_LOSS, AnswerPair, FilePosition, Ids, RowError, decoded, shown

BESIDE_IDS = ("labels", "attention_mask", "position_ids", *LOSS_MASKS)
_PROMPT_LENGTHS = ("prompt_length", "prompt_ids_len")
OTHER_FIELDS = ("seq_lengths", "shift_labels", *_PROMPT_LENGTHS)
PAIR_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")


def read_ids(row: dict[str, Any], place: FilePosition) -> list[Ids]:
    """One document, or several if the row was packed."""
    if row.get("shift_labels") is not None and row.get("labels") is None:
        raise RowError("shift_labels is not read. Give labels, aligned with input_ids.")
    ids = integers(row, "input_ids")
    beside = {name: integers(row, name) for name in BESIDE_IDS if row.get(name) is not None}
    weights = {name: numbers_in(row[name]) for name in (*WEIGHTS, *EXAMPLE_WEIGHTS) if name in row}
    beside |= {name: np.array(each, np.int32) for name, each in weights.items() if isinstance(each, list)}
    if row.get(TOKEN_WEIGHTS) is not None:
        beside[TOKEN_WEIGHTS] = weights_in(row, TOKEN_WEIGHTS, 1)
    for name, values in beside.items():
        if len(values) != len(ids):
            raise RowError(f"{len(ids)} input_ids but {len(values)} {name}. Give one for each id.")
        if "mask" in name and values.max(initial=0) > 1:
            raise RowError(f"{name} may hold only 0 and 1. Give each document its own row.")
    labels, kept = beside.get("labels"), beside.get("attention_mask", np.ones_like(ids)) == 1
    masks = [values for name, values in beside.items() if name in LOSS_MASKS or (name in weights and not values.all())]
    if labels is None and not masks and (length := first_filled(row, _PROMPT_LENGTHS)):
        masks = [np.cumsum(kept) > integers({length: [numbers_in(row[length])]}, length)[0]]
    if masks:
        labels = np.where(np.all(masks, axis=0), ids if labels is None else labels, np.int32(NO_LOSS))
    if row.get("seq_lengths") is not None:
        lengths = integers(row, "seq_lengths")
        if lengths.sum() not in (len(ids), kept.sum()):
            raise RowError(f"{len(ids)} input_ids, but seq_lengths add up to {lengths.sum()}. Make them agree.")
        starts = np.cumsum(lengths)[:-1]
        starts = np.cumsum(np.append(0, kept))[starts] if lengths.sum() == len(ids) else starts
    else:
        starts = np.flatnonzero(beside["position_ids"][kept][1:] == 0) + 1 if "position_ids" in beside else ids[:0]
    documents = [Ids(place, each) for each in np.split(ids[kept], starts)]
    for document, own in zip(documents, np.split(np.flatnonzero(kept), starts), strict=True):
        document.labels = None if labels is None else labels[own]
        document.weight = beside[TOKEN_WEIGHTS][own] if TOKEN_WEIGHTS in beside else 1
    return documents


def read_id_pair(row: dict[str, Any], place: FilePosition) -> AnswerPair:
    given = first_filled(row, ("prompt_ids", "prompt_input_ids"))
    prompt = integers(row, given) if given else np.empty(0, np.int32)
    answers = [integers(row, name) for name in PAIR_IDS[1:]]
    # With no prompt of their own, the sides are whole texts, which begin alike.
    if not given and (text := first_filled(row, PROMPTS)) and answers[0][:2].tolist() != answers[1][:2].tolist():
        raise RowError(f"{text} is not tokenised, but the answers are, so they would have no prompt. Add prompt_ids.")
    unlabelled = np.full_like(prompt, NO_LOSS)
    return AnswerPair(place, *(Ids(place, np.append(prompt, ids), np.append(unlabelled, ids)) for ids in answers))


def integers(row: dict[str, Any], name: str) -> np.ndarray:
    values = row[name]
    if isinstance(values, str) and values.lstrip().startswith("["):
        values = decoded(values, name)
    if not isinstance(values, list):
        raise RowError(f"{name} must be a list of integers, as in [5, 17, 2], not {shown(values)}.")
    kinds = (int, bool) if "mask" in name else (int,)
    if not set(map(type, values)).issubset(kinds):
        for value in values:
            if not (type(value) in kinds or (type(value) is float and value.is_integer())):
                raise RowError(f"{name} must be a flat list of integers, but holds {shown(value)}.")
    if values and (min(values) < 0 or max(values) > LARGEST_ID):
        for value in values:
            if not (0 <= value <= LARGEST_ID or (name == "labels" and value == NO_LOSS)):
                allowed = f"Ids run from 0 to {LARGEST_ID:,}, and a label of {NO_LOSS} means no loss"
                raise RowError(f"{name} holds {shown(value)}, outside any vocabulary. {allowed}.")
    return np.array(values, np.int32)
