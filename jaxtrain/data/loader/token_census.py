"""Which of some tokens a run's data holds."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxtrain.data.loader.reply_ends import label_blocks
from jaxtrain.data.loader.rows import ROWS_VERSION
from jaxtrain.data.loader.sources import Sources


class Census(NamedTuple):
    inputs: set[int]
    """Those that another token of their document follows."""
    targets: set[int]
    """Those that carry a loss."""

    @property
    def all(self) -> set[int]:
        return self.inputs | self.targets


def census(sources: Sources, among: Collection[int], vocab: int) -> Census:
    """From up to 134 million tokens a file. Synthetic data holds every id below `vocab`, but no token as such."""
    wanted, found = np.array([token for token in among if token < vocab], np.int64), Census(set(), set())
    for source in sources.train:
        if (corpus := sources.corpus(source, ROWS_VERSION)) is None:
            found.targets.update(wanted[wanted >= sources.tokenizer.vocab_size].tolist())
            continue
        for ids in label_blocks(corpus.shards, of_tokens=True):
            found.inputs.update(np.unique(ids[:-1][np.isin(ids[:-1], wanted) & (ids[1:] >= 0)]).tolist())
        for labels in label_blocks(corpus.shards):
            found.targets.update(np.unique(labels[np.isin(labels, wanted)]).tolist())
    return found
