"""A run's training data: each step's rows as a pure function of the step and one cursor per source."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxtrain.config import Config, check_layout
from jaxtrain.data.loader import fingerprints
from jaxtrain.data.loader.fingerprints import Fingerprint
from jaxtrain.data.loader.phases import Phases
from jaxtrain.data.loader.prompt_rows import PromptRows
from jaxtrain.data.loader.reply_ends import stop_tokens
from jaxtrain.data.loader.rows import ROWS_VERSION, CorpusRows, RowArrays, SyntheticRows
from jaxtrain.data.loader.schedule import Inherited, Schedule, inherit
from jaxtrain.data.loader.sources import Sources, tokenizer_notes
from jaxtrain.data.store.shards import Corpus
from jaxtrain.data.tokenising.tokenizer import Tokenizer
from jaxtrain.errors import InputError, naming
from jaxtrain.objectives.registry import objective_of
from jaxtrain.settings.data import SYNTHETIC, Source
from jaxtrain.settings.training import DEFAULT_STEPS
from jaxtrain.text import counted

if TYPE_CHECKING:
    import grain

# Of positions and fingerprints. It rises with any change to how rows are cut or ordered.
VERSION = 1
ENTROPY_TOKENS = 1 << 23


@dataclass(frozen=True)
class DataPosition:
    cursors: Mapping[str, int]
    """How many rows each source has given."""

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "cursors": dict(self.cursors)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if saved.get("version") != VERSION:
            raise InputError(f"a data position of version {saved.get('version')}, but this release reads {VERSION}.")
        return cls(dict(saved["cursors"]))


@dataclass(frozen=True)
class StepRows:
    rows: int
    read: Callable[[int, int], RowArrays]
    """Gives the rows [start, stop), and touches no others."""
    next_position: DataPosition
    step: int = 1


@dataclass(frozen=True)
class _CutSource:
    name: str
    rows: CorpusRows | PromptRows | SyntheticRows
    corpus: Corpus | None = None


def open_training_data(
    config: Config, sources: Sources | None = None, rows_version: int = ROWS_VERSION
) -> "TrainingData":
    """Cuts `data.train` into rows as the config says. Whether a new run should train on them is for `admission`."""
    sources = sources or Sources(config)
    cut: list[_CutSource] = []
    for index, source in enumerate(sources.train):
        with naming("data.train"):
            earlier_rows = sum(len(each.rows) for each in cut if each.corpus)
            corpus = sources.corpus(source, rows_version)
            cut.append(_cut(source.source, corpus, index, config, earlier_rows, rows_version))
    tokenizer, holds_chats = sources.tokenizer, any(source.holds_chats for source in sources.train)
    shards = [shard for each in cut if each.corpus for shard in each.corpus.shards]
    tokenizer.stop_on(stop_tokens(shards, tokenizer, holds_chats))
    return TrainingData(config, cut, tokenizer, rows_version)


def _cut(
    source: Source, corpus: Corpus | None, index: int, config: Config, earlier_rows: int, version: int
) -> _CutSource:
    if corpus is None:
        key = (config.train.seed, 0, index)
        return _CutSource(source.name, SyntheticRows(sys.maxsize - 1, config.data.seq_len, config.model.vocab, key))
    if config.data.holdout:
        corpus, held_out = corpus.split(config.data.holdout)
        corpus = replace(corpus, notes=[f"{counted(held_out.tokens, 'more token')} held out", *corpus.notes])
    if corpus.shards[0].prompts:
        return _CutSource(source.name, PromptRows(corpus, config, earlier_rows), corpus)
    rows = CorpusRows(corpus, config.data, first_number=earlier_rows, version=version)
    if not len(rows):
        raise InputError(f"data.holdout={config.data.holdout} leaves nothing of {source.path}. Lower it, or add data.")
    return _CutSource(source.name, rows, corpus)


def _carried_over(
    source: _CutSource, cursor: int, parent: Config, saved: Fingerprint, config: Config
) -> tuple[int, str]:
    """The parent's cursor, converted to this run's rows, and a phrase that tells the user how exact that is."""
    goes_on = "goes on where it stopped"
    cut_alike = all(getattr(parent.data, key) == getattr(config.data, key) for key in ("seq_len", "long_documents"))
    version = fingerprints.rows_version(saved)
    cut_alike &= version == ROWS_VERSION or not source.rows.left_out
    if cut_alike or not (source.corpus and isinstance(source.rows, CorpusRows)):
        return cursor, goes_on
    before, now = CorpusRows(source.corpus, parent.data, version=version), source.rows
    epoch, place = divmod(cursor, len(before))
    if not config.data.shuffle:
        return epoch * len(now) + now.row_for(before, place), goes_on
    if len(before) == len(now):
        return cursor, goes_on
    return cursor * len(now) // len(before), (
        f"goes on {place / len(before):.1%} into epoch {epoch + 1}. Its rows are cut and shuffled anew, so the rest of "
        "this epoch may repeat some tokens and miss others"
    )


class TrainingData:
    def __init__(self, config: Config, sources: list[_CutSource], tokenizer: Tokenizer, rows_version: int) -> None:
        from jaxtrain.data.loader import order  # Grain imports JAX, which `prepare` and the checks of files do without.

        self.config, self.tokenizer = config, tokenizer
        self._sources, self._order, self._rows_version = sources, order, rows_version
        self._repeats = objective_of(config).repeats
        self._follow({})
        # Keyed by content, so that neither a source's name nor its place in the list changes its order.
        keys = [f"{config.train.seed} {source.corpus.digest}" if source.corpus else None for source in sources]
        self._endless = [
            order.endless(source.rows, key if config.data.shuffle else None)
            for source, key in zip(sources, keys, strict=True)
        ]
        if config.train.epochs and any(source.corpus is None for source in sources):
            raise InputError("train.epochs has no meaning for synthetic data, which never ends. Set train.steps.")

    def start(self) -> DataPosition:
        return DataPosition(dict.fromkeys(self._cursor_names, 0))

    def resume(self, saved: Fingerprint) -> None:
        """Takes up what the run that saved this fingerprint had inherited, if it is a branch."""
        self._follow(saved.get("inherited", {}))

    def branch(
        self, parent: Config, saved: Fingerprint, step: int, stopped: DataPosition
    ) -> tuple[DataPosition, list[str]]:
        """Goes on from where another run's data was after `step`, and returns the position and each source's fate."""
        self._follow(inherit(self.config, parent, saved.get("inherited", {}), step))
        cursors, fates = dict(self.start().cursors), []
        cause = fingerprints.why_all_start_again(saved, self.fingerprint)
        earlier = {} if cause else fingerprints.same_sources(saved, self.fingerprint)
        for name, source in zip(self._cursor_names, self._sources, strict=True):
            if name in earlier:
                cursor = stopped.cursors.get(earlier[name], 0)
                cursors[name], fate = _carried_over(source, cursor, parent, saved, self.config)
            else:
                fate = f"starts from its beginning: {cause or 'the parent had no source with these tokens'}"
            fates.append(f"{source.name} {fate}.")
        return DataPosition(cursors), fates

    def rows_at(self, step: int) -> int:
        return self._phases.at(step).rows

    def skips(self, step: int) -> bool:
        """Whether `data.skip_steps` leaves this step's batch out."""
        return any(first <= step <= last for first, last in self._schedule.skip_steps)

    def plan(self, step: int, position: DataPosition) -> StepRows:
        """The rows of a step (from 1) that begins at `position`. It reads nothing and changes nothing.

        A skipped step moves the position as any other does, but its rows are padding.
        """
        span = self._phases.at(step)
        mixture = self._order.Mixture(self._cursors(position), span.weights, span.rows // self._repeats)
        drawn = self._order.each_repeated(self._order.mixed(self._endless, mixture), self._repeats)
        rows = self._order.once([]) if self.skips(step) else drawn
        return StepRows(span.rows, self._order.reader(rows, self.config), self._after(position, step, step + 1), step)

    def steps(self, first: int, position: DataPosition) -> "grain.MapDataset[StepRows]":
        """The rest of the run, from the step `first`, which begins at `position`."""
        numbers = self._order.steps(first, self.total_steps())
        return numbers.map(lambda step: self.plan(step, self._after(position, first, step)))

    def _after(self, position: DataPosition, first: int, stop: int) -> DataPosition:
        """Where the steps [first, stop) end, if they begin at `position`."""
        cursors = self._cursors(position)
        for span, steps in self._phases.lengths(first, stop):
            cursors = self._order.Mixture(cursors, span.weights, span.rows // self._repeats * steps).next_cursors
        return DataPosition(dict(zip(self._cursor_names, cursors, strict=True)))

    def _cursors(self, position: DataPosition) -> list[int]:
        return [position.cursors.get(name, 0) for name in self._cursor_names]

    def all_rows(self) -> tuple[int, Callable[[int, int], RowArrays]]:
        """The number of rows of all sources, and a function that reads [start, stop) of them in the order of `row_ids`.

        Rows past the last are padding. Synthetic data has no end, and is no part of them.
        """
        rows = [source.rows for source in self._sources if source.corpus]
        joined = self._order.once(*rows) if rows else self._order.once([])
        return sum(map(len, rows)), self._order.reader(joined, self.config)

    def rows_to_come(self, first: int, position: DataPosition) -> Iterator[RowArrays]:
        """Batches that hold every row of the steps from `first` on, and perhaps others."""
        steps, (count, read) = self.steps(first, position), self.all_rows()
        is_endless = any(source.corpus is None for source in self._sources)
        if is_endless or len(steps) * self.config.train.global_batch < count:
            return (plan.read(0, plan.rows) for plan in map(steps.__getitem__, range(len(steps))))
        size = self.config.train.global_batch
        return (read(start, start + size) for start in range(0, count, size))

    @property
    def is_weighted(self) -> bool:
        """Whether some rows have `token_weights`."""
        return any(shard.weights is not None for it in self._sources if it.corpus for shard in it.corpus.shards)

    def total_steps(self) -> int:
        train = self.config.train
        if train.tokens:
            return self._phases.steps_for(Fraction(train.tokens, self.config.data.seq_len))
        if train.epochs:
            used = [any(weights) for weights in zip(*(span.weights for span in self._phases.spans), strict=True)]
            rows = sum(len(source.rows) for source, is_used in zip(self._sources, used, strict=True) if is_used)
            return self._phases.steps_for(Fraction(str(train.epochs)) * rows * self._repeats)
        return train.steps or DEFAULT_STEPS

    def _follow(self, inherited: Inherited) -> None:
        config = self.config
        self._inherited, self._schedule = inherited, Schedule.of(config, inherited)
        self._phases = Phases(self._schedule, {source.name: len(source.rows) for source in self._sources})
        for rows in {span.rows for span in self._phases.spans} - config.data.batch_sizes(config.train.global_batch):
            with naming(f"the branch inherits a batch of {rows:,} rows"):
                check_layout(config.replace(train={"global_batch": rows}))

    @property
    def _cursor_names(self) -> list[str]:
        """A lone source's file may be renamed without losing its place."""
        return [source.name for source in self._sources] if len(self._sources) > 1 else ["train"]

    @property
    def fingerprint(self) -> Fingerprint:
        """What a saved position rests on. Paths are no part of it, so data may move."""
        data = self.config.data
        settings = {f"data.{key}": getattr(data, key) for key in ("seq_len", "packing", "shuffle", "holdout")}
        sources = {
            name: {
                "digest": each.corpus.digest if each.corpus else SYNTHETIC,
                "tokens": each.corpus and each.corpus.tokens,
            }
            | ({"left_out": each.rows.left_out} if each.rows.left_out else {})
            for name, each in zip(self._cursor_names, self._sources, strict=True)
        }
        mixtures = [
            [span.step, dict(zip(self._cursor_names, span.weights, strict=True))] for span in self._phases.spans
        ]
        settings["train.seed"] = self.config.train.seed
        # Only where they apply: a run's default folder is named after its fingerprint.
        rare: Fingerprint = {"skip_steps": list(map(list, self._schedule.skip_steps)), "inherited": self._inherited}
        rare["rows"] = self._rows_version > 1 and self._rows_version
        usual = {"version": VERSION, "settings": settings, "sources": sources, "mixtures": mixtures}
        return usual | {key: value for key, value in rare.items() if value}

    def summary(self, total_steps: int) -> list[str]:
        """Plain lines for the start of a run: each source's size, how often the run passes over it, and the phases."""
        cursors = self._cursors(self._after(self.start(), 1, total_steps + 1))
        lines = []
        for source, rows in zip(self._sources, cursors, strict=True):
            share = f", {rows / max(1, sum(cursors)):.1%} of the rows" if len(cursors) > 1 else ""
            if source.corpus is None:
                lines.append(f"{source.name}: random ids below {self.config.model.vocab:,}{share}")
                continue
            noun = "pair" if source.corpus.holds_pairs else "prompt" if source.corpus.shards[0].prompts else "document"
            size = f"{counted(source.corpus.tokens, 'token')} in {counted(source.corpus.documents, noun)}"
            passes = float(f"{rows / len(source.rows):.3g}")
            epochs = "1 epoch" if passes == 1 else f"{passes:g} epochs"
            lines.append(f"{source.name}: {size}, {counted(len(source.rows), 'row')}; {epochs}{share}")
            lines += [f"{source.name}: {note}" for note in (*source.corpus.notes, *source.rows.notes)]
        return lines + self._schedule.describe(self.config, total_steps) + tokenizer_notes(self.config, self.tokenizer)

    def unigram_entropy(self) -> float | None:
        """The loss, in nats, of a model that knows only how often each token occurs; None for synthetic data.

        It is exact up to 8 million tokens a source, and estimated from as many beyond that.
        """
        shares = np.zeros(self.config.model.vocab)
        for source, weight in zip(self._sources, self._phases.spans[0].weights, strict=True):
            if source.corpus is None or source.corpus.shards[0].prompts:
                return None
            counts, part = np.zeros_like(shares), min(1.0, ENTROPY_TOKENS / source.corpus.tokens)
            for shard in source.corpus.shards:
                stop = shard.start + max(1, round((shard.stop - shard.start) * part))
                ids = (shard.labels or shard.tokens)[shard.start : stop].astype(np.int64)
                counts += np.bincount(ids[(ids >= 0) & (ids < len(counts))], minlength=len(counts))
            shares += weight * counts / max(1, counts.sum())
        shares = shares[shares > 0] / shares.sum()
        return float(-(shares * np.log(shares)).sum())
