"""Reads files, tokenises them on every core, and appends them to a store."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxtrain.data.raw.data_file import DataFile
from jaxtrain.data.raw.files import stamps
from jaxtrain.data.raw.forms import IS_A_PAIR
from jaxtrain.data.raw.readers import read_records
from jaxtrain.data.raw.records import AnswerPair, Broken, Chat, Completion, Ids, RawRecord, ReadOptions, Text
from jaxtrain.data.store import checking, replacing, token_store
from jaxtrain.data.store.token_store import Contents, Manifest, Recipe, TokenizerRecord
from jaxtrain.data.store.writer import StoreWriter
from jaxtrain.data.tokenising.progress_bar import ProgressBar
from jaxtrain.data.tokenising.record_arrays import Encoded, encode_records, with_chats_rendered
from jaxtrain.data.tokenising.tokenizer import Tokenizer
from jaxtrain.errors import InputError
from jaxtrain.files.writing.replacing import NotOurs, in_own_folder, write_file
from jaxtrain.objectives.objective import USUAL
from jaxtrain.settings.data import BYTES
from jaxtrain.text import counted, to_stderr

BATCH_CHARACTERS = 1 << 20
# While the library's threads encode one batch on every core, Python reads the next and unpacks the last.
BATCHES_IN_FLIGHT = 3
SECONDS_BETWEEN_COMMITS = 2.0


class _Records(NamedTuple):
    records: list[RawRecord]
    file: int
    records_of_file: int
    bytes_read: int


class Job:
    def __init__(
        self, files: list[DataFile], tokenizer: Tokenizer, options: ReadOptions, tokenizer_is_named: bool
    ) -> None:
        self.files, self.tokenizer, self.options = files, tokenizer, options
        self.tokenizer_is_named = tokenizer_is_named
        self.recipe = Recipe(
            files=[str(file.path) for file in files],
            stamps=stamps(files),
            tokenizer_digest=tokenizer.files_digest,
            tokenizer_settings=tokenizer.settings_digest,
            text_field=options.text_field,
            text_documents=options.text_documents,
            bad_rows=options.bad_rows,
            objective=USUAL[options.rows],
            encoding=options.encoding,
        )

    def write(self, folder: Path, resume: bool) -> None:
        start, earlier = self.resume_point(folder) if resume else (Contents(), Contents())
        if start.tokens:
            to_stderr(f"going on after {counted(start.tokens, 'token')}, in {self.files[start.file].path}")
        replacing.remove_tokenizer(folder)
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
        has_text = set(writer.manifest.contents.kinds) - {"ids", "pair"}
        writer.finish(tokenizer=self._save_tokenizer(writer) if self.tokenizer_is_named or has_text else None)

    def _save_tokenizer(self, writer: StoreWriter) -> TokenizerRecord:
        """The manifest lists the files before they are there, so that a later try knows them for its own."""
        tokenizer, folder = self.tokenizer, writer.folder
        files = {f"{token_store.TOKENIZER}/{name}": content for name, content in tokenizer.contents().items()}
        for name in (name for name in files if (folder / name).exists()):
            raise NotOurs(folder / name)
        record = TokenizerRecord(
            name=tokenizer.name,
            fingerprint=tokenizer.fingerprint,
            chat_digest=tokenizer.chat_digests[0],
            eos_id=tokenizer.eos_id,
            is_default=tokenizer.name == BYTES and not self.tokenizer_is_named,
            files=sorted(files),
        )
        writer.commit(tokenizer=record)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_file(folder / name, content, in_own_folder)
        return record

    def resume_point(self, folder: Path) -> tuple[Contents, Contents]:
        """The latest recorded state that rests only on unchanged files, and the one to fall back on after it."""
        with contextlib.suppress(InputError):
            old = token_store.read_manifest(folder)
            is_resumable = not old.complete and old.version == token_store.VERSION
            for point in (old.contents, old.before_this_file) if is_resumable else ():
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
            if any(isinstance(record, Text | Completion | Chat | AnswerPair) for record in batch.records):
                _ = self.tokenizer.eos_id  # Parsed here, once, rather than by each thread.
            records = with_chats_rendered(batch.records, self.tokenizer)
            pending.append((batch, pool.submit(encode_records, records, self.tokenizer)))
            if len(pending) == BATCHES_IN_FLIGHT:
                done, future = pending.popleft()
                yield done, future.result()
        for done, future in pending:
            yield done, future.result()

    def _batches(self, start: Contents, sizes: list[int]) -> Iterator[_Records]:
        records: list[RawRecord] = []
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
    skip = "" if row.cause == IS_A_PAIR else " data.bad_rows=skip (--bad-rows for prepare) leaves such rows out."
    return InputError(f"{row.place}: {row.cause}{skip}")


def _cost(record: RawRecord) -> int:
    """Roughly the memory that encoding it takes, in characters of text."""
    if isinstance(record, Text):
        return 64 + len(record.text)
    if isinstance(record, Chat):
        return sum(256 + 2 * len(str(message["content"])) for message in record.messages) + 64
    if isinstance(record, Completion):
        return 64 + 2 * len(record.prompt) + len(record.completion)
    if isinstance(record, AnswerPair):
        return _cost(record.chosen) + _cost(record.rejected)
    return 64 + (len(record.ids) if isinstance(record, Ids) else 0)
