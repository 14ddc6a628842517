"""The keys whose defaults follow from a saved adapter, or from the tokens that `model.vocab` adds."""

import contextlib

from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface import architectures
from jaxtrain.huggingface.peft.adapter_config import adapter_in
from jaxtrain.huggingface.peft.saved_lora import SavedLora
from jaxtrain.settings.lora import Tuning
from jaxtrain.settings.number_ranges import joined
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Settings


def with_adapter_defaults(settings: Settings) -> Settings:
    lora = settings.get("lora", {})
    if lora.get("init_from") and not settings.get("model", {}).get("init_from"):
        raise InputError("lora.init_from needs model.init_from: the model that the adapters were trained on.")
    if not lora.get("init_from") or _is_complete(lora):
        return settings
    saved = SavedLora(str(lora["init_from"])).settings
    stated = {key: value for key, value in lora.items() if (value or key == "tokens") and key != "init_from"}
    return settings | {"lora": saved | stated}


def _is_complete(lora: Settings) -> bool:
    """A run's own config.yaml has all the keys, and so outlives the folder."""
    return bool(lora.get("rank") and lora.get("targets"))


def with_token_defaults(config: Config, settings: Settings) -> Config:
    """The tokens that need no look at the data. A new run adds the untrained ones that its data has."""
    model, lora = config.model, settings.get("lora", {})
    if not model.init_from:
        return config
    saved = SavedLora(str(config.lora.init_from)) if config.lora.init_from and not _is_complete(lora) else None
    if "vocab" not in settings["model"]:
        vocab = max(model.vocab, saved.vocab if saved else 0, _vocab_of_own_adapter(model.init_from))
        config = config.with_value("model.vocab", vocab)
    if saved and saved.vocab and not config.data.tokenizer and (saved.path / "tokenizer.json").is_file():
        config = config.with_value("data.tokenizer", str(saved.path))  # It says which tokens its rows are for.
    if not config.lora.rank or "tokens" in lora or tables_are_frozen(config):
        return config
    old, new = architectures.architecture_of(model.init_from)["vocab"], config.model.vocab
    tokens = joined([*(saved.tokens if saved else ()), *[(old, new - 1)] * (new > old)])
    return config.with_value("lora.tokens", tokens or None)


def _vocab_of_own_adapter(source: str) -> int:
    with contextlib.suppress(InputError):  # Reading the weights reports it, which a run under way never does.
        if folder := adapter_in(source):
            return SavedLora(str(folder)).vocab
    return 0


def tables_are_frozen(config: Config) -> bool:
    """Whether `train.freeze` names both the embedding and the head."""
    blueprint = blueprint_of(config.model, Tuning(freeze=config.train.freeze))
    return not {blueprint.embedding, blueprint.head} & blueprint.trained.keys()
