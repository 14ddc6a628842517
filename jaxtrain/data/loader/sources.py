"""Opens what an entry of `data.train` or `data.eval` names, and checks it against the model and the tokenizer."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.rows import check_ids
from jaxtrain.data.raw.data_file import DataFile
from jaxtrain.data.raw.downloads import on_disk
from jaxtrain.data.raw.files import Listing, counted, find_files
from jaxtrain.data.raw.records import ReadOptions
from jaxtrain.data.store import token_store
from jaxtrain.data.store.checking import check_on_opening
from jaxtrain.data.store.foreign import open_datatrove, open_megatron
from jaxtrain.data.store.shards import Corpus
from jaxtrain.data.tokenising.preparation import cached_store, discard_cached
from jaxtrain.data.tokenising.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.data.tokenising.tokenizer_files import has_tokenizer
from jaxtrain.errors import InputError
from jaxtrain.files.opening import UTF8
from jaxtrain.settings.data import BUILT_IN, BYTES, SYNTHETIC, Source

# Of token files read in place, this much is hashed and checked at the start; each batch is checked as it is read.
SAMPLED_BYTES = 8 << 20


def check_files(config: Config) -> None:
    """Raises if a source names no data, or held-out files would train. It reads no file and imports no JAX."""
    trained = _files_by_path("data.train", config.data.train_sources, config)
    for held_out in _files_by_path("data.eval", config.data.eval_sources, config).values():
        for path, files in trained.items():
            # Naming the same data twice is a choice. A folder or a glob that sweeps it in is a slip.
            if files & held_out and files - held_out:
                raise InputError(
                    f"data.train: {path} takes in {min(files & held_out)}, which data.eval holds out. "
                    "Move that file, or name the others with a glob."
                )


def _files_by_path(key: str, sources: tuple[Source, ...], config: Config) -> dict[str, set[Path]]:
    with naming(key):
        named = (source for source in sources if source.path != SYNTHETIC)
        listings = {source.path: list_source(source, config, key == "data.eval") for source in named}
        return {path: {file.path.resolve() for file in listing.files} for path, listing in listings.items()}


def read_options(source: Source, config: Config) -> ReadOptions:
    data = config.data
    encoding = UTF8 if source.path == BUILT_IN else data.encoding
    return ReadOptions(data.text_field, data.text_documents, data.bad_rows, config.train.objective, encoding)


def list_source(source: Source, config: Config, held_out: bool = False) -> Listing:
    return find_files([source.path], None, read_options(source, config), held_out)


def tokenizer_spec(config: Config) -> str:
    """`data.tokenizer`; else that of `model.init_from`; else that of a token store in `data.train`; else `bytes`."""
    if config.data.tokenizer:
        return config.data.tokenizer
    model = config.model.init_from
    if model and (has_tokenizer(Path(model)) or not Path(model).is_dir()):
        return model
    for source in config.data.train_sources:
        with contextlib.suppress(InputError):  # Opening the data reports it; exporting a model needs no data.
            first = list_source(source, config).files[0] if source.path != SYNTHETIC else None
            if first and first.format == "store" and has_tokenizer(own := on_disk(first).path / token_store.TOKENIZER):
                return str(own)
    return BYTES


def run_tokenizer(config: Config) -> Tokenizer:
    return load_tokenizer(tokenizer_spec(config), config.data.chat_template)


def check_synthetic(config: Config) -> None:
    if config.train.objective == "dpo":
        raise InputError(
            "synthetic data has no preference pairs, which train.objective=dpo needs. Name a file of them."
        )


def tokenizer_notes(config: Config, tokenizer: Tokenizer) -> list[str]:
    """Says so if the tokenizer is not the imported model's."""
    model = config.model.init_from
    if not model or tokenizer.name == model:
        return []
    if not config.data.tokenizer:
        return [f"{model} holds no tokenizer, so any text is tokenised with {tokenizer.name}"]
    with contextlib.suppress(InputError):  # It may have none.
        own = load_tokenizer(model)
        if own.files_digest != tokenizer.files_digest and (count := tokenizer.ids_unlike(own)):
            return [
                f"warning: the tokenizer {tokenizer.name} is not the one that {model} was trained with, and gives "
                f"{counted(count, 'id')} another meaning. Leave data.tokenizer out to use the model's own"
            ]
    return []


@contextlib.contextmanager
def naming(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def open_corpus(source: Source, config: Config, tokenizer: Tokenizer, held_out: bool = False) -> Corpus:
    listing = list_source(source, config, held_out)
    if listing.is_raw:
        folder = cached_store(listing.files, tokenizer, read_options(source, config))
        corpus, manifest = token_store.open_store(folder, functools.partial(discard_cached, folder))
        _check_suits(folder, manifest, config, tokenizer, source.path)
        parts = [corpus]
    else:
        parts = [_open_tokenised(on_disk(file), config, tokenizer, len(listing.files)) for file in listing.files]
    shards = [shard for part in parts for shard in part.shards]
    for shard in (shard for shard in shards if (shard.sides is not None) != (config.train.objective == "dpo")):
        if shard.sides is not None:
            raise InputError(f"{shard.name}: holds preference pairs, which only train.objective=dpo trains on.")
        raise InputError(
            f"{shard.name}: holds no preference pairs, which train.objective=dpo needs. "
            "Name rows with chosen and rejected, or a store made with prepare --objective dpo."
        )
    if not any(shard.stop > 1 for shard in shards):
        raise InputError(f"{source.path}: the data set is empty. It needs a document of two tokens or more.")
    digest = hashlib.sha256(" ".join(part.digest for part in parts).encode()).hexdigest()[:32]
    notes = dict.fromkeys(note for part in parts for note in part.notes)
    return Corpus(shards, digest, listing.notes + list(notes))


def _open_tokenised(file: DataFile, config: Config, tokenizer: Tokenizer, files: int) -> Corpus:
    """One of so many files, which share the time that checking may take."""
    budget = SAMPLED_BYTES // files
    try:
        if file.format == "store":
            corpus, manifest = token_store.open_store(file.path)
            _check_suits(file.path, manifest, config, tokenizer)
            return replace(corpus, notes=corpus.notes + check_on_opening(file.path, manifest, files))
        corpus = (open_megatron if file.format == "megatron" else open_datatrove)(file.path, budget)
    except OSError as error:
        raise InputError(f"{error.filename or file.path}: {error.strerror}. Give data that can be read.") from None
    for shard in corpus.shards:
        check_ids(shard.tokens[: max(1024, budget // 4)], config.model.vocab, shard.name)
    return corpus


def _check_suits(
    folder: Path, manifest: token_store.Manifest, config: Config, tokenizer: Tokenizer, cache_of: str | None = None
) -> None:
    contents, made_with, vocab = manifest.contents, manifest.tokenizer, config.model.vocab
    if made_with and manifest.recipe.tokenizer_digest != tokenizer.files_digest:
        # Version 1 knew only the default template.
        same_chats = made_with.chat_digest in tokenizer.chat_digests[: 2 if manifest.version == 1 else 1]
        own, again = folder / token_store.TOKENIZER, f"Prepare it again with --tokenizer {tokenizer.name}"
        if made_with.fingerprint != tokenizer.fingerprint:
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
