"""Held-out data: every row once, in order, whatever the batch size."""

import functools
from collections.abc import Callable, Iterator, Sequence

from jaxtrain.config import Config
from jaxtrain.data.loader.rows import ROWS_VERSION, CorpusRows, RowArrays, SyntheticRows
from jaxtrain.data.loader.sources import Sources, naming
from jaxtrain.errors import InputError
from jaxtrain.settings.data import HOLDOUT

SYNTHETIC_ROWS = 64


def in_batches(
    count: int, read: Callable[[int, int], RowArrays], rows: int
) -> Iterator[Callable[[int, int], RowArrays]]:
    """For each batch of so many rows, a function that reads its rows [start, stop). The last one is padded."""

    def shifted(first: int, start: int, stop: int) -> RowArrays:
        return read(first + start, first + stop)

    return (functools.partial(shifted, first) for first in range(0, count, rows))


class EvalData:
    def __init__(self, rows: CorpusRows | SyntheticRows, config: Config, notes: Sequence[str] = ()) -> None:
        self._rows, self._config = rows, config
        self.notes = [*notes, *rows.notes]
        """What was left out of it, or split."""

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self, rows: int) -> Iterator[Callable[[int, int], RowArrays]]:
        return in_batches(*self.all_rows(), rows)

    def all_rows(self) -> tuple[int, Callable[[int, int], RowArrays]]:
        """As `TrainingData.all_rows`, for this one source."""
        return len(self), self._read

    def _read(self, start: int, stop: int) -> RowArrays:
        from jaxtrain.data.loader import order  # Grain imports JAX, which `prepare` does without.

        return order.batch(order.once(self._rows), start, stop, self._config)


def open_eval_data(
    config: Config, sources: Sources | None = None, rows_version: int = ROWS_VERSION
) -> dict[str, EvalData]:
    """The sources of `data.eval` and `data.holdout` by name; empty if there are none.

    Documents are kept whole where they fit, so the loss depends neither on their order nor on `data.packing`.
    """
    data = config.data
    if not data.evaluates:
        return {}
    sources = sources or Sources(config)
    opened: dict[str, CorpusRows | SyntheticRows] = {}
    notes: dict[str, list[str]] = {}
    whole_documents = functools.partial(CorpusRows, config=data, keep_documents_whole=True, version=rows_version)
    for each in sources.eval:
        with naming("data.eval"):
            if corpus := sources.corpus(each, rows_version):
                opened[each.source.name], notes[each.source.name] = whole_documents(corpus), corpus.notes
            else:
                opened[each.source.name] = SyntheticRows(SYNTHETIC_ROWS, data.seq_len, config.model.vocab, (0, 1, 0))
    for each in sources.train if data.holdout else ():
        if not (whole := sources.corpus(each, rows_version)):
            continue
        with naming("data.holdout"):
            source = each.source
            name = f"{HOLDOUT}-{source.name}" if len(data.train_sources) > 1 else HOLDOUT
            _, corpus = whole.split(data.holdout)
            if name in opened:
                raise InputError(f"data.eval also has a source named {name}. Give that one another name.")
            if corpus.tokens < 2:
                raise InputError(f"{data.holdout} of {source.path} is a single token. Raise it, or add data.")
            opened[name] = whole_documents(corpus)
    return {name: EvalData(rows, config, notes.get(name, ())) for name, rows in opened.items()}
