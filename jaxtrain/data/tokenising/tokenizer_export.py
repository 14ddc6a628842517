"""A tokenizer's files for an export: those that came in, changed only where they would not give the trained ids."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxtrain.data.tokenising.tokenizer_files import (
    DEFINITION,
    GENERIC_CLASS,
    SETTINGS,
    TEKKEN,
    TokenizerFiles,
    json_bytes,
    read_tokenizer_files,
    write_files,
)
from jaxtrain.files.reading.json_file import read_json

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# No code goes with an export, and nothing that would let another program run some.
_REMOTE_CODE_KEYS = ("auto_map", "trust_remote_code")


def export(files: TokenizerFiles, originals: Mapping[str, bytes], eos_token: str | None) -> dict[str, bytes]:
    """`files` are as the run used them, and `originals` those beside `tokenizer.json` that it was read from."""
    kept = dict(originals) | {DEFINITION: files.definition.encode()}
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch), kept)
        source = read_tokenizer_files(scratch)
        before = read_json(Path(scratch, SETTINGS)) if SETTINGS in kept else {}
    settings = {key: value for key, value in before.items() if key not in _REMOTE_CODE_KEYS}
    if (source.chat_template, source.named_templates) != (files.chat_template, files.named_templates):
        kept = {name: it for name, it in kept.items() if "chat_template" not in name and name != TEKKEN}
        kept |= files.template_files
        settings = {key: value for key, value in settings.items() if key != "chat_template"} | files.template_settings
    is_unreadable = isinstance(written := settings.get("eos_token"), dict) and "__type" not in written
    if eos_token and (is_unreadable or source.special_tokens.get("eos_token") != eos_token):
        settings["eos_token"] = eos_token
    if not class_keeps_ids(str(settings.get("tokenizer_class")), files):
        settings["tokenizer_class"] = GENERIC_CLASS
        # In transformers 4, the generic class would also give token_type_ids, which the model refuses.
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    return kept if settings == before else kept | {SETTINGS: json_bytes(settings)}


def class_keeps_ids(name: str, files: TokenizerFiles) -> bool:
    """In transformers 5, a model's own class takes only the vocabulary and merges, and builds all else itself."""
    if (name := name.removesuffix("Fast")) in ("PreTrainedTokenizer", "TokenizersBackend"):
        return True
    settings, definition = files.settings, json.loads(files.definition)
    space = settings.get("add_prefix_space")
    bytes_in = {"type": "ByteLevel", "add_prefix_space": bool(space)}
    words = {"type": "Split", "pattern": {"Regex": _QWEN2_WORDS}, "behavior": "Isolated"}
    scheme = "never" if space is False else "always" if settings.get("legacy") else "first"
    # The normalizer, the pre-tokenizer, and whether unknown characters fall back to bytes.
    built = {
        "GPT2Tokenizer": (None, bytes_in | {"use_regex": True}, False),
        "Qwen2Tokenizer": ({"type": "NFC"}, {"pretokenizers": [words, bytes_in | {"use_regex": False}]}, False),
        "LlamaTokenizer": (None, {"type": "Metaspace", "prepend_scheme": scheme, "split": False}, True),
        "GemmaTokenizer": ({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}, ..., True),
    }
    if name not in built:
        return False
    (normalizer, splitter, falls_back), model = built[name], definition["model"]
    if splitter is ...:  # It cuts at spaces, of which the normalizer leaves none.
        splitter = definition.get("pre_tokenizer") and {"type": "Split", "pattern": {"String": " "}}
    return (
        _holds(definition.get("normalizer"), normalizer)
        and _holds(definition.get("pre_tokenizer"), splitter)
        and (model.get("type"), bool(model.get("byte_fallback"))) == ("BPE", falls_back)
        and not any(model.get(key) for key in ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"))
    )


def _holds(found: Any, wanted: Any) -> bool:
    """Whether `found` is `wanted`, apart from further keys."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(_holds(found.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_holds, found, wanted))
    return bool(found == wanted)
