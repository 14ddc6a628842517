"""Tokenises files into a store: a named one for `prepare`, or one in the cache for a run on raw files."""

import contextlib
import dataclasses
import errno
import hashlib
import itertools
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.data.raw.data_file import DataFile
from jaxtrain.data.raw.files import MANIFEST, counted, find_files, stamps
from jaxtrain.data.raw.forms import NEEDS_DPO
from jaxtrain.data.raw.readers import read_records, suited_objective
from jaxtrain.data.raw.records import Broken, Chat, Completion, Ids, Objective, Pair, ReadOptions, Record, Text
from jaxtrain.data.store import checking, token_store
from jaxtrain.data.store.blocks import checksums_name
from jaxtrain.data.store.token_store import Contents, Manifest, Recipe, TokenizerRecord
from jaxtrain.data.store.writer import StoreWriter
from jaxtrain.data.tokenising.progress_bar import ProgressBar, tell
from jaxtrain.data.tokenising.record_arrays import Encoded, encode_records, with_chats_rendered
from jaxtrain.data.tokenising.tokenizer import Tokenizer, load_tokenizer
from jaxtrain.errors import InputError
from jaxtrain.files.opening import UTF8
from jaxtrain.locks import Busy, NoLocks, locked
from jaxtrain.paths import cache_folder, local_folder, real_path
from jaxtrain.settings.data import BUILT_IN, BYTES, BadRows, TextDocuments, absolute

BATCH_CHARACTERS = 1 << 20
# While the library's threads encode one batch on every core, Python reads the next and unpacks the last.
BATCHES_IN_FLIGHT = 3
SECONDS_BETWEEN_COMMITS = 2.0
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
    objective: Objective | None = None,
    encoding: str = UTF8,
) -> dict[str, Any]:
    """Tokenises files, folders and globs into the store `out`, or goes on with it, and says what it holds.

    With no tokenizer, text becomes bytes and rows of `input_ids` may hold any id. With no `objective`, it is `dpo`
    if the first row can only be a preference pair. Given `out` itself in place of files, it only checks that store.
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
    options = dataclasses.replace(options, objective=objective or suited_objective(listing.files[0], options))
    job = _Job(
        listing.files,
        load_tokenizer(tokenizer or BYTES, chat_template),
        options,
        tokenizer_is_named=tokenizer is not None,
    )
    with _writing(folder):
        if overwrite or not _is_done(folder, job):
            job.write(folder, resume=not overwrite)
    return _report(folder, job.tokenizer, listing.notes)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        _check_is_free(folder)
        with _locked(folder, wait=False):
            yield
    except OSError as error:
        advice = "Make room or choose another --out; the same command goes on where this one stopped."
        raise InputError(f"{error.filename or folder}: {error.strerror}. {advice}") from None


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
        "notes": notes + corpus.notes,
    }


def cached_store(files: list[DataFile], tokenizer: Tokenizer, options: ReadOptions) -> Path:
    """The finished store of these files in the cache. Of several processes that ask, one writes and the rest wait."""
    job = _Job(files, tokenizer, options, tokenizer_is_named=False)
    key = hashlib.sha256(f"{token_store.VERSION} {job.recipe.model_dump()!a}".encode()).hexdigest()[:32]
    folder = cache_folder() / "tokens" / key
    try:
        return folder if _is_whole(folder) else _fill_cache(folder, job)
    except OSError as error:
        advice = "Set JAXTRAIN_CACHE to a folder that can hold the tokens."
        raise InputError(f"{error.filename or folder}: {error.strerror}. {advice}") from None


def discard_cached(folder: Path, cause: str) -> OSError:
    """For damage found in mid-run. It is the machine's failure and not bad input, so launchers start the job again."""
    with contextlib.suppress(OSError):
        (folder / MANIFEST).unlink()
    return OSError(errno.EIO, f"{cause}. That is only a cache: the same command makes it again, and goes on.")


def _fill_cache(folder: Path, job: "_Job") -> Path:
    """All of a job's processes come here at once. With no lock to take turns by, each works apart and one is kept."""
    with contextlib.suppress(NoLocks), _locked(folder, wait=True):
        if not _is_whole(folder):
            if (folder / checksums_name(token_store.ENDS)).exists():
                tell(f"the token cache {folder} is damaged, so it is made again")
            job.write(folder, resume=True)
        return folder
    kept = folder.with_suffix(".unlocked")
    if not _is_whole(kept):
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (own := Path(scratch, "store")).mkdir()
            job.write(own, resume=False)
            with contextlib.suppress(OSError):  # Another process was first.
                if kept.exists() and not _is_whole(kept):
                    kept.rename(Path(scratch, "damaged"))
                own.rename(kept)
    return kept


def _is_whole(folder: Path) -> bool:
    try:
        checking.check_on_opening(folder, token_store.open_store(folder)[1])
    except InputError:
        return False
    return True


def _check_is_free(folder: Path) -> None:
    if not folder.exists() or (folder / MANIFEST).exists():
        return
    if not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} exists and is not a token store. Give --out a new or empty folder.")


def _is_done(folder: Path, job: "_Job") -> bool:
    """Whether the folder holds this job's finished store. Another job's is never replaced unasked."""
    if not (folder / MANIFEST).exists():
        return False
    manifest = token_store.read_manifest(folder)
    cause = "it or its input has changed since"
    if manifest.complete:
        _check_same_settings(folder, manifest.recipe, job.recipe)
        if manifest.recipe == job.recipe and not manifest.may_be_misread:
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
        tell(f"{folder} is made again: {cause}")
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
            lock.enter_context(locked(folder / _LOCK, required=wait))
        except Busy:
            if not wait:
                raise InputError(
                    f"another process is writing {folder}. Wait for it, or choose another --out."
                ) from None
            notice = threading.Timer(5, tell, [f"waiting for another process to finish tokenising into {folder}"])
            notice.start()
            try:
                lock.enter_context(locked(folder / _LOCK, wait=True))
            finally:
                notice.cancel()
        yield


class _Records(NamedTuple):
    records: list[Record]
    file: int
    records_of_file: int
    bytes_read: int


class _Job:
    def __init__(
        self, files: list[DataFile], tokenizer: Tokenizer, options: ReadOptions, tokenizer_is_named: bool
    ) -> None:
        self.files, self.tokenizer, self.options = files, tokenizer, options
        self.tokenizer_is_named = tokenizer_is_named
        self.recipe = Recipe(
            files=[str(file.path) for file in files],
            stamps=stamps(files),
            tokenizer_digest=tokenizer.files_digest,
            text_field=options.text_field,
            text_documents=options.text_documents,
            bad_rows=options.bad_rows,
            objective=options.objective,
            encoding=options.encoding,
        )

    def write(self, folder: Path, resume: bool) -> None:
        start, earlier = self.resume_point(folder) if resume else (Contents(), Contents())
        if start.tokens:
            tell(f"going on after {counted(start.tokens, 'token')}, in {self.files[start.file].path}")
        writer = StoreWriter(folder, Manifest(recipe=self.recipe, contents=start, before_this_file=earlier))
        try:
            self._append_all(writer)
        except (InputError, KeyboardInterrupt):
            writer.commit()
            raise
        for file, was, now in zip(self.files, self.recipe.stamps, stamps(self.files), strict=True):
            if was != now:
                StoreWriter(folder, Manifest(recipe=self.recipe))
                raise InputError(f"{file.path} changed while it was read. Start again once it is complete.")
        self._check_is_not_empty(writer.manifest.contents)
        shutil.rmtree(folder / token_store.TOKENIZER, ignore_errors=True)
        record = None
        if self.tokenizer_is_named or set(writer.manifest.contents.kinds) - {"ids", "pair"}:
            tokenizer = self.tokenizer
            tokenizer.save(folder / token_store.TOKENIZER)
            record = TokenizerRecord(
                name=tokenizer.name,
                fingerprint=tokenizer.fingerprint,
                chat_digest=tokenizer.chat_digests[0],
                eos_id=tokenizer.eos_id,
                is_default=tokenizer.name == BYTES and not self.tokenizer_is_named,
            )
        writer.finish(tokenizer=record)

    def resume_point(self, folder: Path) -> tuple[Contents, Contents]:
        """The latest recorded state that rests only on unchanged files, and the one to fall back on after it."""
        with contextlib.suppress(InputError):
            old = token_store.read_manifest(folder)
            for point in () if old.complete or old.may_be_misread else (old.contents, old.before_this_file):
                same_input = _up_to(old.recipe, point.file) == _up_to(self.recipe, point.file)
                same_input &= self.options.bad_rows == "skip" or not point.skipped_rows
                if same_input and all(token_store.size_of(folder / name) >= size for name, size in point.sizes.items()):
                    checking.check_arrays(folder, point)
                    return point, old.before_this_file
        return Contents(), Contents()

    def _append_all(self, writer: StoreWriter) -> None:
        sizes = [file.path.stat().st_size for file in self.files]
        committed = time.monotonic()
        with ProgressBar(sum(sizes)) as progress, ThreadPoolExecutor(BATCHES_IN_FLIGHT) as pool:
            for batch, encoded in self._encoded(self._batches(writer.manifest.contents, sizes), pool):
                if encoded.broken and self.options.bad_rows == "error":
                    raise _bad_row_error(encoded.broken[0])
                self._check_ids(encoded)
                writer.append(encoded, batch.file, batch.records_of_file)
                progress.show(batch.bytes_read, writer.manifest.contents.tokens)
                if time.monotonic() - committed >= SECONDS_BETWEEN_COMMITS:
                    writer.commit()
                    committed = time.monotonic()

    def _encoded(self, batches: Iterator[_Records], pool: ThreadPoolExecutor) -> Iterator[tuple[_Records, Encoded]]:
        pending: deque[tuple[_Records, Future[Encoded]]] = deque()
        for batch in batches:
            if any(isinstance(record, Text | Completion | Chat | Pair) for record in batch.records):
                _ = self.tokenizer.eos_id  # Parsed here, once, rather than by each thread.
            records = with_chats_rendered(batch.records, self.tokenizer)
            pending.append((batch, pool.submit(encode_records, records, self.tokenizer)))
            if len(pending) == BATCHES_IN_FLIGHT:
                done, future = pending.popleft()
                yield done, future.result()
        for done, future in pending:
            yield done, future.result()

    def _batches(self, start: Contents, sizes: list[int]) -> Iterator[_Records]:
        records: list[Record] = []
        characters, bytes_before, count = 0, sum(sizes[: start.file]), 0
        for index in range(start.file, len(self.files)):
            count = start.records if index == start.file else 0
            with self.files[index].path.open("rb") as file:
                for record in itertools.islice(read_records(self.files[index], file, self.options), count, None):
                    records.append(record)
                    count, characters = count + 1, characters + _cost(record)
                    if characters >= BATCH_CHARACTERS:
                        yield _Records(records, index, count, bytes_before + file.tell())
                        records, characters = [], 0
            bytes_before += sizes[index]
        if records:
            yield _Records(records, len(self.files) - 1, count, bytes_before)

    def _check_ids(self, batch: Encoded) -> None:
        if not (self.tokenizer_is_named and "ids" in batch.kinds):
            return
        for values in (batch.tokens, batch.labels):
            if values is not None and values.max(initial=0) >= self.tokenizer.vocab_size:
                raise InputError(
                    f"{batch.place_of(int(values.argmax()))}: the id {values.max()} is outside the vocabulary of "
                    f"{self.tokenizer.name}, which has {self.tokenizer.vocab_size:,} entries. "
                    "Name the tokenizer that made these ids, or leave --tokenizer out."
                )

    def _check_is_not_empty(self, contents: Contents) -> None:
        what = str(self.files[0].path) + (f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else "")
        if not contents.tokens and contents.skipped_rows:
            raise InputError(f"{what}: every row is bad. The first: {contents.first_skipped[0]}")
        if not contents.tokens:
            raise InputError(f'{what}: the data set is empty. It needs some text, or a row such as {{"text": "..."}}.')


def _up_to(recipe: Recipe, file: int) -> Recipe:
    files = {"files": recipe.files[: file + 1], "stamps": recipe.stamps[: file + 1]}
    return recipe.model_copy(update=files | {"bad_rows": None})


def _bad_row_error(row: Broken) -> InputError:
    skip = "" if row.cause == NEEDS_DPO else " data.bad_rows=skip (--bad-rows for prepare) leaves such rows out."
    return InputError(f"{row.place}: {row.cause}{skip}")


def _cost(record: Record) -> int:
    """Roughly the memory that encoding it takes, in characters of text."""
    if isinstance(record, Text):
        return 64 + len(record.text)
    if isinstance(record, Chat):
        return sum(256 + 2 * len(str(message["content"])) for message in record.messages) + 64
    if isinstance(record, Completion):
        return 64 + 2 * len(record.prompt) + len(record.completion)
    if isinstance(record, Pair):
        return _cost(record.chosen) + _cost(record.rejected)
    return 64 + (len(record.ids) if isinstance(record, Ids) else 0)
