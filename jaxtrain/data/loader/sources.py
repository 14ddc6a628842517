"""Opens what an entry of `data.train` or `data.eval` names, and checks it against the model and the tokenizer."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.prompt_rows import open_prompts
from jaxtrain.data.loader.reply_ends import with_final_ends
from jaxtrain.data.loader.rows import check_ids
from jaxtrain.data.raw.data_file import RAW_FORMATS, DataFile
from jaxtrain.data.raw.downloads import on_disk
from jaxtrain.data.raw.files import HASHED_BYTES, READABLE, Listing, find_files
from jaxtrain.data.raw.forms import ON_PAIRS
from jaxtrain.data.raw.readers import suited_rows
from jaxtrain.data.raw.records import ReadOptions
from jaxtrain.data.store import token_store
from jaxtrain.data.store.checking import check_on_opening
from jaxtrain.data.store.foreign import open_datatrove, open_megatron
from jaxtrain.data.store.shards import Corpus
from jaxtrain.data.tokenising.preparation import cached_store, discard_cached
from jaxtrain.data.tokenising.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.data.tokenising.tokenizer_files import has_tokenizer
from jaxtrain.errors import InputError, as_bad_input, naming
from jaxtrain.files.paths import is_url
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.huggingface.hub import model_files
from jaxtrain.huggingface.peft.adapter_config import adapter_in, base_of
from jaxtrain.objectives.objective import RowKind
from jaxtrain.objectives.registry import rows_for, takes_pairs
from jaxtrain.settings.data import BUILT_IN, BYTES, SYNTHETIC, Source
from jaxtrain.text import counted, short_hash

# Of token files read in place, this much is hashed and checked at the start; each batch is checked as it is read.
SAMPLED_BYTES = 8 << 20


@dataclass(frozen=True)
class OpenSource:
    source: Source
    corpus: Corpus | None = None
    """None for synthetic data."""
    listing: Listing | None = None
    manifests: Sequence[token_store.Manifest] = ()
    """Of its stores, or of the one in the cache."""

    @property
    def holds_chats(self) -> bool:
        prompts = self.corpus.shards[0].prompts if self.corpus else ()
        return any("chat" in it.contents.kinds for it in self.manifests) or any(it.is_chat for it in prompts)


class Sources:
    """A run's sources as tokens, before they are cut into rows. Raw files are tokenised when first asked for."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(tokenizer_spec(self._config), self._config.data.chat_template)

    @functools.cached_property
    def train(self) -> list[OpenSource]:
        return self._opened("data.train", self._config.data.train_sources)

    @functools.cached_property
    def eval(self) -> list[OpenSource]:
        return self._opened("data.eval", self._config.data.eval_sources)

    def corpus(self, source: OpenSource, rows_version: int) -> Corpus | None:
        """With the labels that this version of the rows has."""
        if source.corpus and source.holds_chats and rows_version >= 2:
            return with_final_ends(source.corpus, self.tokenizer)
        return source.corpus

    def _opened(self, key: str, sources: Sequence[Source]) -> list[OpenSource]:
        tokenizer = self.tokenizer
        with naming(key):
            return [_open_source(source, self._config, tokenizer, key == "data.eval") for source in sources]


def check_files(config: Config) -> None:
    """Raises if a source names no data. It reads no more than the top of a table, and imports no JAX."""
    with naming("train.tasks"):
        for task in config.train.tasks:
            list_task(task, config)
    for key, sources in (("data.train", config.data.train_sources), ("data.eval", config.data.eval_sources)):
        with naming(key):
            for source in (source for source in sources if source.path != SYNTHETIC):
                list_source(source, config, key == "data.eval")


def read_options(source: Source, config: Config) -> ReadOptions:
    data = config.data
    encoding = UTF8 if source.path == BUILT_IN else data.encoding
    rows = rows_for(config.train.objective)
    field = "prompt" if (rows, data.text_field) == ("prompts", "text") else data.text_field
    return ReadOptions(field, data.text_documents, data.bad_rows, rows, encoding)


def task_options(config: Config) -> ReadOptions:
    return ReadOptions("prompt", rows="prompts", encoding=config.data.encoding)


def list_task(task: Source, config: Config) -> Listing:
    return find_files([task.path], None, task_options(config), held_out=True)


def list_source(source: Source, config: Config, held_out: bool = False) -> Listing:
    return find_files([source.path], None, read_options(source, config), held_out)


def is_quick_to_open(source: Source, config: Config) -> bool:
    """On this machine, and either tokenised or small."""
    if source.path == SYNTHETIC or is_url(source.path):
        return source.path == SYNTHETIC
    listing = list_source(source, config)
    return not listing.is_raw or sum(file.path.stat().st_size for file in listing.files) <= HASHED_BYTES


def rows_in(sources: Sequence[Source], config: Config) -> RowKind:
    """The kind of rows in the first source; the objective's kind, if they suit it or cannot be read."""
    with contextlib.suppress(InputError, OSError):
        if sources[0].path == SYNTHETIC:
            return "documents"
        first = list_source(sources[0], config, held_out=True).files[0]
        if first.format == "store":
            return token_store.read_manifest(on_disk(first).path).recipe.rows
        return suited_rows(first, read_options(sources[0], config)) if first.format in RAW_FORMATS else "documents"
    return rows_for(config.train.objective)


def tokenizer_spec(config: Config) -> str:
    """`data.tokenizer`; else that of `model.init_from`; else that of a token store in `data.train`; else `bytes`."""
    if config.data.tokenizer:
        return config.data.tokenizer
    model = config.model.init_from
    if model and (own := tokenizer_of_model(model)):
        return own
    for source in config.data.train_sources:
        with contextlib.suppress(InputError):  # Opening the data reports it; exporting a model needs no data.
            first = list_source(source, config).files[0] if source.path != SYNTHETIC else None
            if first and first.format == "store" and has_tokenizer(kept := on_disk(first).path / token_store.TOKENIZER):
                return str(kept)
    return BYTES


def tokenizer_of_model(model: str) -> str | None:
    """An adapter that has no tokenizer takes its base model's."""
    if adapter_in(model) and not model_files.find_file(model, "tokenizer.json"):
        model = base_of(model)
    return model if has_tokenizer(Path(model)) or not Path(model).is_dir() else None


def tokenizer_notes(config: Config, tokenizer: Tokenizer) -> list[str]:
    """Says so if the tokenizer that the user named is not the imported model's."""
    model = config.model.init_from
    if not (model and config.data.tokenizer) or tokenizer.name == model:
        return []
    with contextlib.suppress(InputError):  # It may have none.
        own = load_tokenizer(model)
        if own.files_digest != tokenizer.files_digest and (count := tokenizer.ids_unlike(own)):
            return [
                f"warning: the tokenizer {tokenizer.name} is not the one that {model} was trained with, and gives "
                f"{counted(count, 'id')} another meaning. Leave data.tokenizer out to use the model's own"
            ]
    return []


def _open_source(source: Source, config: Config, tokenizer: Tokenizer, held_out: bool) -> OpenSource:
    needs_pairs, objective = takes_pairs(config), config.train.objective
    rows = rows_for(objective)
    if rows in ("prompts", "unpaired") and source.path in (SYNTHETIC, BUILT_IN):
        raise InputError(
            f"{source.path} has no rows with a prompt, which train.objective={objective} needs. Name a file."
        )
    if source.path == SYNTHETIC:
        if needs_pairs:
            raise InputError(
                f"synthetic data has no preference pairs, which train.objective={objective} needs. Name a file of them."
            )
        return OpenSource(source)
    listing = list_source(source, config, held_out)
    if rows == "prompts":
        return OpenSource(source, open_prompts(listing, config, tokenizer, read_options(source, config)), listing)
    opened: list[tuple[Corpus, token_store.Manifest | None]]
    if listing.is_raw:
        folder = cached_store(listing.files, tokenizer, read_options(source, config))
        corpus, manifest = token_store.open_store(folder, functools.partial(discard_cached, folder))
        _check_suits(folder, manifest, config, tokenizer, source.path)
        opened = [(corpus, manifest)]
    else:
        opened = [_open_tokenised(on_disk(file), config, tokenizer, len(listing.files)) for file in listing.files]
    if any((rows == "unpaired") != bool(manifest and manifest.recipe.rows == "unpaired") for _, manifest in opened):
        raise InputError(
            f"{source.path} was not prepared for train.objective={objective}. Add --objective {objective}."
        )
    parts = [part for part, _ in opened]
    shards = [shard for part in parts for shard in part.shards]
    for shard in (shard for shard in shards if (shard.sides is not None) != needs_pairs):
        if shard.sides is not None:
            raise InputError(f"{shard.name}: holds preference pairs, which only {ON_PAIRS} trains on.")
        raise InputError(
            f"{shard.name}: holds no preference pairs, which train.objective={objective} needs. "
            f"Name rows with chosen and rejected, or a store made with prepare --objective {objective}."
        )
    if not any(shard.stop > 1 for shard in shards):
        raise InputError(f"{source.path}: the data set is empty. It needs a document of two tokens or more.")
    digest = short_hash(" ".join(part.digest for part in parts))
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    corpus = Corpus(shards, digest, listing.notes + list(notes))
    return OpenSource(source, corpus, listing, [manifest for _, manifest in opened if manifest])


def _open_tokenised(
    file: DataFile, config: Config, tokenizer: Tokenizer, files: int
) -> tuple[Corpus, token_store.Manifest | None]:
    """One of so many files, which share the time that checking may take."""
    budget = SAMPLED_BYTES // files
    with as_bad_input(file.path, READABLE):
        if file.format == "store":
            corpus, manifest = token_store.open_store(file.path)
            _check_suits(file.path, manifest, config, tokenizer)
            return replace(corpus, notes=corpus.notes + check_on_opening(file.path, manifest, files)), manifest
        corpus = (open_megatron if file.format == "megatron" else open_datatrove)(file.path, budget)
    for shard in corpus.shards:
        check_ids(shard.tokens[: max(1024, budget // 4)], config.model.vocab, shard.name)
    return corpus, None


def _check_suits(
    folder: Path, manifest: token_store.Manifest, config: Config, tokenizer: Tokenizer, cache_of: str | None = None
) -> None:
    contents, made_with, vocab = manifest.contents, manifest.tokenizer, config.model.vocab
    digests = manifest.recipe.tokenizer_digest, manifest.recipe.tokenizer_settings
    if made_with and digests != (tokenizer.files_digest, tokenizer.settings_digest):
        # Version 1 knew only the default template.
        same_chats = made_with.chat_digest in tokenizer.chat_digests[: 2 if manifest.version == 1 else 1]
        own, again = folder / token_store.TOKENIZER, f"Prepare it again with --tokenizer {tokenizer.name}"
        if made_with.fingerprint not in tokenizer.fingerprints[: 2 if manifest.version < 4 else 1]:
            # An imported model knows only its own tokenizer's ids.
            other = "." if config.model.init_from else f", or set data.tokenizer={own}."
            raise InputError(
                f"the store {folder} was made with another tokenizer ({made_with.name}) than this run's "
                f"({tokenizer.name}). {again}{other}"
            )
        if "chat" in contents.kinds and not same_chats:
            raise InputError(
                f"the store {folder} was made with another chat template than this run's. "
                f"data.chat_template={own} would work, or prepare it again with this one."
            )
    if contents.largest_id[0] >= vocab and "ids" not in contents.kinds:
        raise InputError(
            f"{contents.largest_id[1]}: the tokenizer {tokenizer.name} gives the id {contents.largest_id[0]}, outside "
            f"the vocabulary of model.vocab={vocab}. model.vocab={tokenizer.vocab_size} would work."
        )
    check_ids(np.array(contents.largest_id[:1]), vocab, contents.largest_id[1])
    if not contents.targets:
        raise InputError(
            f"{cache_of or folder}: no token carries a loss. "
            "The data needs a label other than -100 after a document's first token."
        )
