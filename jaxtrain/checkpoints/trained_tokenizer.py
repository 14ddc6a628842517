"""The tokenizer of a checkpoint as its run used it, and the tokens on which its model stops."""

from typing import Any

from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.data import Tokenizer, load_tokenizer
from jaxtrain.data.tokenising.stops import inside_replies
from jaxtrain.huggingface.configs.generation import generation_settings


def as_trained(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Tokenizer:
    """Adds what the checkpoint's own files do not say."""
    template = checkpoint.config.data.chat_template
    if template and not checkpoint.manifest["tokenizer"]["stored"]:
        tokenizer = load_tokenizer(tokenizer.name, template)
    if checkpoint.manifest["format"] == 1:  # It did not record what ended the replies.
        tokenizer.stop_on(tokenizer.turn_end_ids)
    elif tokenizer.reply_end_ids:  # An earlier release took the end of gpt-oss's reasoning for a reply's.
        tokenizer.stop_on(set(tokenizer.reply_end_ids) - inside_replies(tokenizer))
    return tokenizer


def named_stop_ids(origin: dict[str, Any]) -> list[int]:
    """Those on which transformers stops the imported model."""
    return _listed(generation_settings(origin).get("eos_token_id"))


def stop_ids(tokenizer: Tokenizer, origin: dict[str, Any] | None) -> list[int]:
    """Those that the imported model named, the tokenizer's end token, and whatever ended the trained replies."""
    origin = origin or {}
    named = named_stop_ids(origin) or _listed(origin.get("config", {}).get("eos_token_id"))
    return list(dict.fromkeys([*named, *_listed(tokenizer.eos_id), *tokenizer.reply_end_ids]))


def _listed(ids: Any) -> list[int]:
    return [token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)]
