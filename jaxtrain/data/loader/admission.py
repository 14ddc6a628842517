"""What a new run refuses to train on or to measure, since the result would not be what the user meant."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxtrain.config import Config
from jaxtrain.data.loader.sources import (
    OpenSource,
    Sources,
    list_source,
    read_options,
    tokenizer_of_model,
    tokenizer_spec,
)
from jaxtrain.data.raw.files import find_files, stamps
from jaxtrain.data.raw.readers import read_records
from jaxtrain.data.raw.records import Chat, Completion, Prompt, ReadOptions, Text
from jaxtrain.data.store.token_store import Manifest, read_manifest
from jaxtrain.data.tokenising.preparation import cached_store
from jaxtrain.data.tokenising.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.data.tokenising.tokenizer_files import CONVERT, has_tokenizer
from jaxtrain.errors import InputError, naming
from jaxtrain.files.paths import is_url
from jaxtrain.files.reading.remote import path_of
from jaxtrain.settings.data import BUILT_IN, BYTES, SYNTHETIC, Source
from jaxtrain.text import short_hash

_RECORDS_PEEKED = 10
_EMPTY_DIGEST = short_hash("")


def check_data_is_named(config: Config, parent: Config | None = None) -> None:
    """`parent` is the run that this one branches from."""
    if config.data.train is None and (not config.model.defaults_to_bytes or (parent and parent.data.train)):
        model = config.checkpoint.load or config.model.init_from or f"a model with model.vocab={config.model.vocab}"
        raise InputError(
            f"data.train is not set, and {model} has no default data. Name your files; data.train={SYNTHETIC} "
            f"measures speed, and data.train={BUILT_IN} is Python's own source."
        )


def check_tokenizer_is_named(config: Config, sources: Sequence[Source]) -> None:
    """From each source's first rows, so that no corpus is turned into bytes before the refusal."""
    if _may_use_bytes(config) or tokenizer_spec(config) != BYTES:
        return
    for source in (source for source in sources if source.path != SYNTHETIC):
        if _begins_with_text(source, config):
            raise _no_tokenizer(config, source)


def check_sources(config: Config, sources: Sources, opened: Sequence[OpenSource]) -> None:
    own = config.model.init_from and tokenizer_of_model(config.model.init_from)
    for each in opened:
        for manifest in each.manifests:
            made_with = manifest.tokenizer
            is_default = made_with and made_with.is_default and sources.tokenizer.name != own
            if is_default and not _may_use_bytes(config):
                raise _no_tokenizer(config, each.source)
            if manifest.version < 4 and (fault := _fault_of_older(manifest, sources.tokenizer)):
                raise InputError(f"{each.source.path} was made by an earlier release, which {fault}. Prepare it again.")
    _check_nothing_is_dropped(config, opened)


def check_template_is_adapters(config: Config, sources: Sources) -> None:
    """Adapters that go on training on chats need the template that they have learnt, unless the user names another."""
    folder, data = config.lora.init_from, config.data
    if not folder or data.tokenizer or data.chat_template or not any(each.holds_chats for each in sources.train):
        return
    if has_tokenizer(Path(folder)) and load_tokenizer(folder).chat_digests != sources.tokenizer.chat_digests:
        raise InputError(
            f"lora.init_from={folder} has another chat template than {sources.tokenizer.name}. Choose one: "
            f"data.tokenizer={folder} would work, as would data.tokenizer={sources.tokenizer.name}."
        )


def check_nothing_held_out_trains(config: Config, sources: Sources) -> None:
    """Files are compared, by path and by content. Rows that two different files share are not looked for."""
    weights = [dict(phase.weights or ()) for phase in config.data.phases]
    trained = [
        each for each in sources.train if each.source.weight != 0 or any(at.get(each.source.name) for at in weights)
    ]
    held_out = defaultdict(list)
    for file in (file for each in sources.eval for file in _files_of(each)):
        held_out[file.path].append(file)
        held_out[file.digest].append(file)
    for each in trained:
        for file in _files_of(each) if held_out else ():
            for same in filter(file.is_same, held_out.get(file.path, []) + held_out.get(file.digest, [])):
                copy = f" as {same.path}" * (same.path != file.path)
                raise InputError(
                    f"data.train: {each.source.path} takes in {file.path}, which data.eval holds out{copy}. Train on "
                    "the other files only, or set data.eval=null and hold out a share with data.holdout=0.05."
                )
        with naming("data.train"):
            if each.listing:
                each.listing.check_none_is_held_out()


def _may_use_bytes(config: Config) -> bool:
    return bool(config.data.tokenizer) or config.model.defaults_to_bytes


def _begins_with_text(source: Source, config: Config) -> bool:
    # Opening the source reports whatever is wrong with it.
    with contextlib.suppress(InputError, OSError):
        listing = list_source(source, config)
        if listing.is_raw:
            with listing.files[0].path.open("rb") as file:
                records = read_records(listing.files[0], file, read_options(source, config))
                sides = (getattr(each, "chosen", each) for each in itertools.islice(records, _RECORDS_PEEKED))
                return any(_is_text(side) for side in sides)
    return False


def _is_text(record: object) -> bool:
    return (
        isinstance(record.content, str | Chat)
        if isinstance(record, Prompt)
        else isinstance(record, Text | Completion | Chat)
    )


def _no_tokenizer(config: Config, source: Source) -> InputError:
    model = config.model
    cause = f"model.vocab={model.vocab} is not a vocabulary of bytes"
    if model.init_from:
        cause = f"{model.init_from} holds no tokenizer.json"
    convert = f" If the model has a tokenizer in another form, {CONVERT}" * bool(model.init_from)
    return InputError(
        f"{source.path} holds text, but no tokenizer is named, and {cause}. Name its folder or Hub name with "
        f"data.tokenizer (--tokenizer for prepare); data.tokenizer={BYTES} would use the text's bytes.{convert}"
    )


def _fault_of_older(manifest: Manifest, tokenizer: Tokenizer) -> str | None:
    """Why an older release's store is unfit, if it is. Small files that are still there are read again to see."""
    recipe, contents = manifest.recipe, manifest.contents
    if any(text.endswith("nothing will stop it") for text in contents.remarks):
        return "gave replies no end token, so the model would not learn to stop"
    is_small = all(len(stamp.split()) == 1 for stamp in recipe.stamps)
    with contextlib.suppress(InputError, OSError):
        if is_small and contents.kinds != ["text"] and stamps(files := find_files(recipe.files).files) == recipe.stamps:
            options = ReadOptions(
                rows=recipe.rows, **recipe.model_dump(include={"text_field", "text_documents", "bad_rows"})
            )
            if read_manifest(cached_store(files, tokenizer, options)).contents.checksums != contents.checksums:
                return "misread some of its rows"
    return None


def _check_nothing_is_dropped(config: Config, opened: Sequence[OpenSource]) -> None:
    accepted = config.data.accept_dropped
    manifests = [manifest for each in opened for manifest in each.manifests]
    lost = {
        kind: manifest.contents.remark(text).removeprefix("warning: ")
        for manifest in manifests
        for text, kind in manifest.dropped.items()
        if kind not in accepted
    }
    if lost:
        # Stores before version 4 do not record whether only earlier turns lost their reasoning, which is harmless.
        is_vague = "reasoning" in lost and any(manifest.version < 4 for manifest in manifests)
        raise InputError(
            f"the model would never see a part of the data: {'; '.join(lost.values())}. Mend the rows, or name a "
            f"template that prints them with data.chat_template. data.accept_dropped={','.join([*accepted, *lost])} "
            "would go on without those parts." + " If only earlier turns' is dropped, prepare it again." * is_vague
        )


class _File(NamedTuple):
    path: str
    digest: str
    is_sampled: bool = False
    """The digest is of a sample, whose size depends on the other files of its source."""

    def is_same(self, other: "_File") -> bool:
        if self.digest == other.digest:
            return self.digest != _EMPTY_DIGEST
        return self.path == other.path and (self.is_sampled or other.is_sampled)


def _files_of(source: OpenSource) -> Iterator[_File]:
    """Its tokens as a whole, its token files, and the files from which its stores were made."""
    if not (source.corpus and source.listing):
        return
    if not source.listing.is_raw:
        yield from (_File(str(file.path.resolve()), str(file.path), True) for file in source.listing.files)
    for manifest in source.manifests:
        for name, stamp in zip(manifest.recipe.files, manifest.recipe.stamps, strict=True):
            digest, *times = [f"{name} {stamp}"] if is_url(name) else stamp.split()
            yield _File(str(path_of(name).resolve()), digest, bool(times))
    yield _File(source.source.path, source.corpus.digest)
