"""What context parallelism computes, saves and sends for one call of attention, or of `ops.recur`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxtrain.kernels.blockwise_attention import attention_blocks, blocks_met, blocks_met_after_halo
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.parallel.context import halo
from jaxtrain.parallel.costing.layouts import FP32, Layouts, Values
from jaxtrain.parallel.costing.transfer import Transfer


@dataclasses.dataclass(frozen=True)
class AttentionCosts:
    """On one `tp` rank, averaged over the layers of a group."""

    layouts: Layouts
    heads: Values
    kv_heads: Values
    head_dim: int
    value_dim: int
    windows: np.ndarray
    """Each layer's sliding window."""

    @functools.cached_property
    def hops(self) -> Values:
        """How many other ranks' keys a layer without a window visits, one after the other."""
        return (self.layouts.choices.cp - 1) * ~self.layouts.uses("ulysses")

    @functools.cached_property
    def share_without_window(self) -> float:
        return float(np.mean(self.windows >= self.layouts.config.data.seq_len))

    @property
    def by_window(self) -> Iterator[tuple[int, float]]:
        """Each window, and the share of the layers that have it."""
        sizes, counts = np.unique(self.windows, return_counts=True)
        return zip(sizes.tolist(), counts / len(self.windows), strict=True)

    @property
    def _kv_width(self) -> Values:
        return self.kv_heads * (self.head_dim + self.value_dim)

    @functools.cached_property
    def _ulysses_kv_width(self) -> Values:
        """Ulysses repeats the key/value heads until `cp` divides them."""
        if not np.any(self.layouts.uses("ulysses")):
            return self._kv_width
        return np.lcm(self.kv_heads.astype(int), self.layouts.choices.cp.astype(int)) * (self.head_dim + self.value_dim)

    @functools.cached_property
    def _halo(self) -> Values:
        """A group's layers share one loop, so all fetch the halo of their widest window."""
        widest = self.windows[self.windows < self.layouts.config.data.seq_len].max(initial=1)
        return halo.length_of(widest, self.layouts.length / 2, self.layouts.choices.cp)

    @property
    def saved_bytes(self) -> Values:
        """What Ulysses saves beyond a layer without `cp`: the output in both layouts, and the repeated heads."""
        layouts, more = self.layouts, self.heads * self.value_dim + self._ulysses_kv_width - self._kv_width
        return layouts.uses("ulysses") * layouts.tokens * more * layouts.itemsize

    @property
    def merging_bytes(self) -> Values:
        """Forward's memory traffic. Each hop adds its output to an fp32 sum, and Ulysses reorders what it exchanges."""
        layouts, size, hops = self.layouts, self.layouts.itemsize, self.hops * self.share_without_window
        per_entry = 2 * (FP32 + size) * hops + 4 * size * layouts.uses("ulysses") + 4 * FP32 * (self.hops > 0)
        return layouts.tokens * (self.heads * self.value_dim + self._kv_width / 2) * per_entry

    @property
    def blockwise_pairs(self) -> Values:
        """The query-key pairs of one row and head in the portable kernel, which computes partly masked blocks whole."""

        def blocks(length: Values) -> tuple[Values, Values]:
            count = attention_blocks(length)
            return count, np.ceil(length / count)

        def causal(length: Values, window: int) -> Values:
            count, size = blocks(length)
            return blocks_met(count, size, window) * size**2

        def under(window: int) -> Values:
            if window >= row:
                zigzag = causal(length, window) + 2 * (cp - 1) * half**2
            else:
                keys = length / 2 + self._halo
                zigzag = 2 * half * blocks_met_after_halo(length / 2, keys, window) * blocks(keys)[1]
            return np.where(self.hops > 0, zigzag, causal(row, window) / cp)

        row, length, cp = self.layouts.config.data.seq_len, self.layouts.length, self.layouts.choices.cp
        half = np.multiply(*blocks(length / 2))
        return sum(under(window) * share for window, share in self.by_window)

    def transfers(self, when: str, forwards: Values, backwards: Values) -> Iterator[Transfer]:
        """In one pass of the layer, which runs attention's forward and its backward so many times."""
        layouts, calls, far = self.layouts, forwards + backwards, self.share_without_window
        if not np.any(calls):
            return
        cp, tp, tokens, size = layouts.choices.cp, layouts.choices.tp, layouts.tokens, layouts.itemsize
        ring, gathered, ulysses = map(layouts.uses, ("ring", "all_gather", "ulysses"))
        ids = FP32 * tokens * rows_hold_many_documents(layouts.config)
        keys, sums = tokens * self._kv_width * size + ids, tokens * self._kv_width * FP32
        yield Transfer("cp", when, "send", keys, far * ring * calls * (cp - 1), cp, tp, overlaps=True)
        # The keys' gradient goes round the ring in fp32. Its last hop is in the keys' type, and overlaps with nothing.
        yield Transfer("cp", when, "send", sums, far * ring * backwards * (cp - 1), cp, tp, overlaps=True)
        yield Transfer("cp", when, "send", keys - ids, far * ring * backwards, cp, tp)
        yield Transfer("cp", when, "all_gather", keys * cp, far * gathered * calls, cp, tp)
        yield Transfer("cp", when, "reduce_scatter", sums * cp, far * gathered * backwards, cp, tp)
        # Ulysses has one all-to-all each for the queries, the keys, the values and the output.
        swapped = tokens * size * (self.heads * (self.head_dim + self.value_dim) + self._ulysses_kv_width)
        yield Transfer("cp", when, "all_to_all", swapped / 4, ulysses * calls * 4, cp, tp, overlaps=0.5)
        yield Transfer("cp", when, "all_gather", ids * cp, ulysses * (ids > 0) * forwards, cp, tp)
        if far < 1:
            # The ring passes a halo on one piece at a time. The all-gather collects the end of every piece.
            reach, near = 2 * self._halo / layouts.length, (1 - far) * (self._halo > 0)
            pieces = np.maximum(np.ceil(reach), 1)
            for moved, count in (keys, calls), (keys - ids, backwards):
                yield Transfer("cp", when, "send", moved * reach / pieces, near * ring * count * pieces, cp, tp)
                yield Transfer(
                    "cp", when, "all_gather", moved * np.minimum(reach, 1) * cp, near * gathered * count, cp, tp
                )


class RecurrenceCosts(NamedTuple):
    """On a `tp` rank. Under `cp`, all-to-alls move either the pieces' summaries, or the whole rows of some heads."""

    layouts: Layouts
    exchanged: list[Values]
    """For whole rows, the bytes a token of each input and then of the output."""
    residuals: Values
    """The bytes a token that the step's backward needs, such as each chunk's state. Backward recomputes them."""
    summaries: list[tuple[Values, Values]]
    """Of a piece's summary and then of its state: the heads, and the bytes of each."""
    fused: tuple[Values, Values]
    """The bytes a token that a fused kernel moves in forward and in backward."""

    @property
    def workspace_bytes(self) -> Values:
        return self.layouts.tokens * self.residuals * self._walks

    @property
    def _walks(self) -> Values:
        """A summary takes one more walk along the chunks for each state's worth of it."""
        return 1 + (self.layouts.choices.cp > 1) * (
            self.summaries[0][1] // self.summaries[1][1] if self.summaries else 0
        )

    def fused_bytes(self, when: str, recomputed: Values) -> Values:
        forwards, backwards = self._runs(when, recomputed)
        return self.layouts.tokens * self._walks * (forwards * self.fused[0] + backwards * self.fused[1])

    @property
    def saved_bytes(self) -> Values:
        """Only full recomputation repeats an all-to-all. Without any, the step's inputs are saved in any case."""
        layouts = self.layouts
        inputs = ~layouts.recomputes("none") * layouts.tokens * sum(self.exchanged[:-1])
        return (layouts.choices.cp > 1) * ~layouts.recomputes("full") * (inputs + sum(self._summary_bytes))

    @property
    def _summary_bytes(self) -> list[Values]:
        """A rank has two pieces of each row, and pads their heads to a multiple of `cp`."""
        rows, cp = self.layouts.choices.micro_batch, self.layouts.choices.cp
        return [2 * np.ceil(rows * heads / cp) * cp * size for heads, size in self.summaries]

    def memory_traffic(self, when: str, recomputed: Values) -> Values:
        """Reordering what is exchanged, and in backward writing and reading the residuals."""
        exchanged = self.layouts.tokens * sum(self.exchanged) * sum(self._runs(when, recomputed))
        unfused = (self.fused[0] == 0) * self.workspace_bytes
        return 2 * ((self.layouts.choices.cp > 1) * exchanged + (when == "backward") * unfused)

    def transfers(self, when: str, recomputed: Values) -> Iterator[Transfer]:
        """In one pass of the layer. `recomputed` is the share of the layers that backward runs again."""
        cp, tp, tokens = self.layouts.choices.cp, self.layouts.choices.tp, self.layouts.tokens
        forwards, backwards = self._runs(when, recomputed)
        if self.exchanged:
            yield Transfer("cp", when, "all_gather", tokens * cp, forwards, cp, tp)  # Where documents start.
        for size in *(tokens * it for it in self.exchanged), *self._summary_bytes:
            yield Transfer("cp", when, "all_to_all", size, forwards + backwards, cp, tp)

    @staticmethod
    def _runs(when: str, recomputed: Values) -> tuple[Values, int]:
        """How often a pass exchanges the values, and how often their gradients."""
        return {"forward": (1, 0), "backward": (recomputed, 1), "weight": (0, 0)}[when]
