"""What a PEFT folder holds of the embedding and the head: the rows of some tokens, whole tables, or both."""

import dataclasses
import re
from collections.abc import Collection
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.settings.section import Settings

EMBEDDING, HEAD = "embed_tokens", "lm_head"
_NAMES = {EMBEDDING: (EMBEDDING, "embeddings"), HEAD: (HEAD,)}
TOKEN_INDICES, ROWS_TENSOR = "trainable_token_indices", "token_adapter.trainable_tokens_delta"
# PEFT saves a resized table under each of its wrappers' names. Despite its name, the delta holds whole rows.
TABLE_TENSOR = re.compile(
    rf"base_model\.model\.(?:model\.|language_model\.)*({'|'.join(_NAMES[EMBEDDING])}|{HEAD})\."
    rf"(weight|token_adapter\.base_layer\.weight|(?:modules_to_save|original_module)\.weight|{ROWS_TENSOR})"
)


@dataclasses.dataclass(frozen=True)
class SavedTable:
    whole: str | None
    """The tensor that replaces the table."""
    is_trained: bool
    """Whether all of that trained, or it was only saved because it had been resized."""
    rows: str | None
    """The tensor that then replaces the rows of `ids`."""
    ids: list[int]


def saved_tables(config: Settings, tensors: Collection[str]) -> dict[str, SavedTable]:
    """For `EMBEDDING` and `HEAD`."""
    matches = filter(None, map(TABLE_TENSOR.fullmatch, tensors))
    found = {(HEAD if match[1] == HEAD else EMBEDDING, match[2]): match[0] for match in matches}
    indices, saved = config.get(TOKEN_INDICES) or {}, config.get("modules_to_save") or []
    if not isinstance(saved, list):
        raise InputError(f"modules_to_save is {shown(saved)}. It must be a list.")
    by_module = indices if isinstance(indices, dict) else {EMBEDDING: indices}
    tables = {}
    for table in (EMBEDDING, HEAD):
        whole = found.get((table, "weight")) or found.get((table, "token_adapter.base_layer.weight"))
        ids: list[int] = next((ids for module, ids in by_module.items() if module.endswith(_NAMES[table])), [])
        if not _are_ids(ids):
            raise InputError(f"{TOKEN_INDICES} is {shown(indices)}. It must list different tokens' ids.")
        is_trained = bool(whole) and any(str(module).endswith(_NAMES[table]) for module in saved)
        tables[table] = SavedTable(whole, is_trained, found.get((table, ROWS_TENSOR)) if ids else None, ids)
    return tables


def _are_ids(ids: Any) -> bool:
    return (
        isinstance(ids, list) and all(type(it) is int and 0 <= it < 2**31 for it in ids) and len(set(ids)) == len(ids)
    )
