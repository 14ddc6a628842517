"""Tokenises files into a store: a named one for `prepare`, or one in the cache for a run on raw files."""

import contextlib
import dataclasses
import errno
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.data.raw.data_file import DataFile
from jaxtrain.data.raw.files import MANIFEST, find_files
from jaxtrain.data.raw.readers import suited_rows
from jaxtrain.data.raw.records import ReadOptions
from jaxtrain.data.store import checking, replacing, token_store
from jaxtrain.data.store.blocks import checksums_name
from jaxtrain.data.store.token_store import Recipe
from jaxtrain.data.tokenising.job import Job
from jaxtrain.data.tokenising.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.errors import InputError, as_bad_input
from jaxtrain.files.locks import Busy
from jaxtrain.files.paths import cache_folder, local_folder, private_cache, real_path
from jaxtrain.files.reading.opening import UTF8
from jaxtrain.files.storage.exclusion import alone
from jaxtrain.files.writing.replacing import remove_drafts
from jaxtrain.objectives.registry import rows_for
from jaxtrain.settings.data import BUILT_IN, BYTES, BadRows, TextDocuments, absolute
from jaxtrain.text import short_hash, to_stderr

# A larger store is too much work to discard because a file was touched.
REMADE_UNASKED_TOKENS = 100_000_000
_LOCK = ".lock"


def prepare(
    files: str | Path | Sequence[str | Path],
    out: str | Path,
    tokenizer: str | Path | None = None,
    *,
    text_field: str = "text",
    text_documents: TextDocuments = "file",
    overwrite: bool = False,
    chat_template: str | Path | None = None,
    bad_rows: BadRows = "error",
    objective: str | None = None,
    encoding: str = UTF8,
) -> dict[str, Any]:
    """Tokenises files, folders and globs into the store `out`, or goes on with it, and says what it holds.

    With no tokenizer, text becomes bytes and rows of `input_ids` may hold any id. With no `objective`, rows are
    read as pairs if the first can only be one. Given `out` itself in place of files, it only checks that store.
    """
    folder = local_folder(out, "--out")
    patterns = [files] if isinstance(files, str | Path) else files
    if not patterns:
        raise InputError("no files to tokenise. Give a file, a folder or a glob.")
    if list(map(real_path, patterns)) == [folder] and (folder / MANIFEST).exists():
        if tokenizer or overwrite or chat_template:
            raise InputError(f"{folder} is already tokenised. {token_store.check_command(folder)} checks it.")
        with _writing(folder):
            checking.check_and_mend(folder, token_store.read_manifest(folder))
        return _report(folder, None, [])
    options = ReadOptions(text_field, text_documents, bad_rows, encoding=encoding)
    options.decoding.codec()
    listing = find_files([BUILT_IN if each == BUILT_IN else absolute(each) for each in patterns], folder, options)
    if not listing.is_raw:
        raise InputError(f"{listing.files[0].path} is already tokenised. Give it to data.train as it is.")
    listing.check_none_is_held_out()
    rows = rows_for(objective) if objective else suited_rows(listing.files[0], options)
    if rows == "prompts":
        raise InputError(f"--objective {objective} reads its prompts as they are. Give the files to data.train.")
    options = dataclasses.replace(options, rows=rows)
    job = Job(
        listing.files,
        load_tokenizer(tokenizer or BYTES, chat_template),
        options,
        tokenizer_is_named=tokenizer is not None,
    )
    with _writing(folder):
        _make(folder, job, overwrite)
    return _report(folder, job.tokenizer, listing.notes)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    with as_bad_input(folder, "Make room or choose another --out; the same command goes on where this one stopped."):
        replacing.check_is_a_store(folder)
        with _locked(folder, wait=False):
            replacing.finish_taking_over(folder)
            yield


def _make(folder: Path, job: Job, overwrite: bool) -> None:
    """A finished store stays as it is until the new one is whole."""
    beside = folder / replacing.UNDER_WAY
    if not overwrite and _is_done(folder, job):
        shutil.rmtree(beside, ignore_errors=True)
    elif _is_unfinished(folder):
        job.write(folder, resume=not overwrite)
    else:
        beside.mkdir(exist_ok=True)
        remove_drafts(beside)
        # Work there can only be an earlier try at replacing the store, so `--overwrite` goes on with it too.
        job.write(beside, resume=True)
        replacing.take_over(folder)


def _is_unfinished(folder: Path) -> bool:
    with contextlib.suppress(InputError):  # Only the manifest may be damaged.
        return not (folder / MANIFEST).exists() or not token_store.read_manifest(folder).complete
    return False


def _report(folder: Path, tokenizer: Tokenizer | None, notes: list[str]) -> dict[str, Any]:
    corpus, manifest = token_store.open_store(folder)
    vocab = (tokenizer or load_tokenizer(folder / token_store.TOKENIZER)).vocab_size if manifest.tokenizer else 0
    return {
        "store": str(folder),
        "files": len(manifest.recipe.files),
        "documents": manifest.contents.documents,
        "tokens": manifest.contents.tokens,
        "longest_document": manifest.contents.longest[0],
        "tokenizer": manifest.tokenizer and manifest.tokenizer.name,
        "vocab": max(vocab, manifest.contents.largest_id[0] + 1),
        "skipped_rows": manifest.contents.skipped_rows,
        "objective": manifest.recipe.objective,
        "dropped": sorted(set(manifest.dropped.values())),
        "notes": notes + corpus.notes,
    }


def cached_store(files: list[DataFile], tokenizer: Tokenizer, options: ReadOptions) -> Path:
    """The finished store of these files in the cache. Of several processes that ask, one writes and the rest wait."""
    job = Job(files, tokenizer, options, tokenizer_is_named=False)
    with as_bad_input(cache_folder(), "Set JAXTRAIN_CACHE to a folder that can hold the tokens."):
        folder = private_cache("tokens") / short_hash(f"{token_store.VERSION} {job.recipe.model_dump()!a}")
        if not _is_whole(folder):
            _fill_cache(folder, job)
    return folder


def discard_cached(folder: Path, cause: str) -> OSError:
    """For damage found in mid-run. It is the machine's failure and not bad input, so launchers start the job again."""
    with contextlib.suppress(OSError):
        (folder / MANIFEST).unlink()
    return OSError(errno.EIO, f"{cause}. That is only a cache: the same command makes it again, and goes on.")


def _fill_cache(folder: Path, job: Job) -> None:
    """All of a job's processes come here at once, and take turns."""
    with _locked(folder, wait=True):
        if not _is_whole(folder):
            if (folder / checksums_name(token_store.ENDS)).exists():
                to_stderr(f"the token cache {folder} is damaged, so it is made again")
            shutil.rmtree(folder / token_store.TOKENIZER, ignore_errors=True)
            job.write(folder, resume=True)
            with contextlib.suppress(OSError):  # So that a copy stays private too. Some file systems have no modes.
                for path in (folder, *folder.rglob("*")):
                    path.chmod(0o700 if path.is_dir() else 0o600)


def _is_whole(folder: Path) -> bool:
    try:
        checking.check_on_opening(folder, token_store.open_store(folder)[1])
    except InputError:
        return False
    return True


def _is_done(folder: Path, job: Job) -> bool:
    """Whether the folder holds this job's finished store. Another job's is never replaced unasked."""
    if not (folder / MANIFEST).exists():
        return False
    manifest = token_store.read_manifest(folder)
    cause = "it or its input has changed since"
    if manifest.complete:
        _check_same_settings(folder, manifest.recipe, job.recipe)
        is_large, is_older = manifest.contents.tokens > REMADE_UNASKED_TOKENS, manifest.version < token_store.VERSION
        if is_older and job.recipe.model_copy(update={"tokenizer_settings": ""}) == manifest.recipe:
            cause = "an earlier release made it, and may have read some rows differently"
            is_current = is_large and not manifest.may_be_misread
        else:
            is_current = manifest.recipe == job.recipe
        if is_current:
            try:
                checking.check_and_mend(folder, manifest)
                return True
            except token_store.Damaged as error:
                cause = error.cause
    if manifest.contents.tokens > REMADE_UNASKED_TOKENS and not job.resume_point(folder)[0].tokens:
        raise InputError(
            f"{folder} holds {manifest.contents.tokens:,} tokens, but {cause}. "
            "Choose another --out, or add --overwrite to make it again."
        )
    if manifest.complete:
        to_stderr(f"{folder} is made again: {cause}")
    return False


def _check_same_settings(folder: Path, old: Recipe, new: Recipe) -> None:
    causes = {"files": "other files", "tokenizer_digest": "another tokenizer or chat template"}
    for key in ("files", "tokenizer_digest", "text_field", "text_documents", "objective"):
        if getattr(old, key) != getattr(new, key):
            cause = causes.get(key, f"{key}={getattr(old, key)}")
            raise InputError(f"{folder} holds a store made with {cause}. Choose another --out, or add --overwrite.")


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as lock:
        try:
            lock.enter_context(alone(folder / _LOCK))
        except Busy:
            if not wait:
                raise InputError(
                    f"another process is writing {folder}. Wait for it, or choose another --out."
                ) from None
            notice = threading.Timer(5, to_stderr, [f"waiting for another process to finish tokenising into {folder}"])
            notice.start()
            try:
                lock.enter_context(alone(folder / _LOCK, wait=True))
            finally:
                notice.cancel()
        remove_drafts(folder)
        yield
