"""Held-out data: every row once, in order, whatever the batch size."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.prompt_rows import PromptRows
from jaxtrain.data.loader.rows import ROWS_VERSION, CorpusRows, RowArrays, SyntheticRows
from jaxtrain.data.loader.sources import Sources
from jaxtrain.data.raw.records import NO_LOSS
from jaxtrain.data.store.shards import Corpus
from jaxtrain.errors import InputError, naming
from jaxtrain.objectives.objective import TOKEN_WEIGHTS
from jaxtrain.settings.data import HOLDOUT

if TYPE_CHECKING:
    import grain

SYNTHETIC_ROWS = 64


class EvalData:
    def __init__(
        self, rows: CorpusRows | PromptRows | SyntheticRows, config: Config, notes: Sequence[str] = ()
    ) -> None:
        self._rows, self._config = rows, config
        self.notes = [*notes, *rows.notes]
        """What was left out of it, or split."""

    @property
    def holds_chats(self) -> bool:
        """As prompts."""
        return isinstance(self._rows, PromptRows) and self._rows.holds_chats

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def read(self) -> Callable[[int, int], RowArrays]:
        from jaxtrain.data.loader import order  # Grain imports JAX, which `prepare` does without.

        read = order.reader(order.once(self._rows), self._config)

        def of_wanted_tokens(start: int, stop: int) -> RowArrays:
            """A token that is weighted out, or is to be unlearnt, has no part in a held-out loss."""
            rows = read(start, stop)
            return rows | {"targets": np.where(rows.pop(TOKEN_WEIGHTS, 1) > 0, rows["targets"], NO_LOSS)}

        return of_wanted_tokens

    def batches(self, rows: int) -> "grain.MapDataset":
        """For each batch of so many rows, a function that reads its rows [start, stop). The last one is padded."""
        from jaxtrain.data.loader import order

        return order.in_batches(len(self), self.read, rows)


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
    opened: dict[str, EvalData] = {}

    def whole_documents(corpus: Corpus) -> CorpusRows | PromptRows:
        if corpus.shards[0].prompts:
            return PromptRows(corpus, config)
        return CorpusRows(corpus, data, keep_documents_whole=True, version=rows_version)

    for each in sources.eval:
        with naming("data.eval"):
            if corpus := sources.corpus(each, rows_version):
                opened[each.source.name] = EvalData(whole_documents(corpus), config, corpus.notes)
            else:
                rows = SyntheticRows(SYNTHETIC_ROWS, data.seq_len, config.model.vocab, (0, 1, 0))
                opened[each.source.name] = EvalData(rows, config)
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
            opened[name] = EvalData(whole_documents(corpus), config)
    return opened
