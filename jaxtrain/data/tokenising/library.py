"""The `tokenizers` library's tokenizer, with what the files beside `tokenizer.json` say of it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from jaxtrain.data.tokenising.tokenizer_files import TokenizerFiles

Offsets = Sequence[tuple[int, int]]


class Backend:
    """It never adds a special token, pads or truncates, whatever its file says."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.library = parsed = tokenizers.Tokenizer.from_str(files.definition)
        self.file_start_ids = _start_ids(parsed.post_processor)
        """What `tokenizer.json` alone puts before a text."""
        _add_configured_tokens(parsed, files)
        self.changed_definition = parsed.to_str() if _apply_switches(parsed, files, self.file_start_ids) else None
        """A `tokenizer.json` that needs no switch, if one changed it. Not every reader heeds them."""
        self.start_ids = _start_ids(parsed.post_processor)
        parsed.encode_special_tokens = files.settings.get("split_special_tokens") is True
        parsed.no_truncation()
        parsed.no_padding()
        # All else that a post-processor does is trim offsets, which would hide spaces from a chat's mask.
        parsed.post_processor = tokenizers.processors.Sequence([])

    @cached_property
    def added_tokens(self) -> dict[int, Any]:
        return self.library.get_added_tokens_decoder()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.library.get_vocab(with_added_tokens=True)

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self.library.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_marked(self, texts: Sequence[str], spans: Sequence[Offsets]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and which of them touch one of its spans."""
        return [
            (np.array(encoding.ids, np.int32), _touching(np.array(encoding.offsets, np.int64).reshape(-1, 2), wanted))
            for encoding, wanted in zip(self.library.encode_batch(texts, add_special_tokens=False), spans, strict=True)
        ]


def _touching(offsets: np.ndarray, spans: Offsets) -> np.ndarray:
    """A token touches a span if more spans start before its end than stop by its start."""
    starts, stops = np.sort(np.array([span for span in spans if span[0] < span[1]], np.int64).reshape(-1, 2), axis=0).T
    return np.searchsorted(starts, offsets[:, 1], "left") > np.searchsorted(stops, offsets[:, 0], "right")


def _add_configured_tokens(parsed: Any, files: TokenizerFiles) -> None:
    """`transformers` also keeps whole the tokens that only the settings name."""
    added = {token.content for token in parsed.get_added_tokens_decoder().values()}
    for options in files.added_tokens:
        if options["content"] not in added:
            parsed.add_tokens([tokenizers.AddedToken(**options)])
            added.add(options["content"])
    named = [name for name in files.special_tokens.values() if parsed.token_to_id(name) is not None]
    parsed.add_special_tokens([name for name in (*named, *files.extra_special_tokens) if name not in added])


def _apply_switches(parsed: Any, files: TokenizerFiles, start_ids: list[int]) -> bool:
    """Says whether any changed the tokenizer."""
    switches, is_changed = files.switches, False
    bos = files.special_tokens.get("bos_token", "")
    bos_id = parsed.token_to_id(bos)
    if bos_id is not None and switches.get("add_bos_token", bos_id in start_ids) != (bos_id in start_ids):
        parsed.post_processor = tokenizers.processors.TemplateProcessing(
            single=[bos] * switches["add_bos_token"] + ["$A"], special_tokens=[(bos, bos_id)]
        )
        is_changed = True
    splitter = parsed.pre_tokenizer
    is_byte_level = isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel)
    if is_byte_level and switches.get("add_prefix_space", splitter.add_prefix_space) != splitter.add_prefix_space:
        splitter.add_prefix_space, is_changed = switches["add_prefix_space"], True
    return is_changed


def _start_ids(post_processor: Any) -> list[int]:
    """Passes one stand-in token through the post-processor, and sees what comes before it."""
    if post_processor is None:
        return []
    stand_in = 2**21
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": stand_in}, unk_token="a"))
    probe.post_processor = post_processor
    ids = probe.encode("a").ids
    return ids[: ids.index(stand_in)]
