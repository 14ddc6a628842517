"""DPO's reference: how much the run's first weights prefer each pair's chosen answer. Scored once, and then read."""

import dataclasses
import io
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxtrain.data import TrainingData
from jaxtrain.data.loader.held_out import in_batches
from jaxtrain.errors import InputError
from jaxtrain.files.place import Place
from jaxtrain.files.writing import run_files
from jaxtrain.job import coordination
from jaxtrain.model.weights import Weights
from jaxtrain.parallel.placement import ReadRows
from jaxtrain.step.evaluation import rows_per_batch
from jaxtrain.step.preferences import pair_of
from jaxtrain.step.program import StepProgram

FILE_NAME = "reference-v1.npz"


@dataclasses.dataclass(frozen=True)
class ReferenceScores:
    margins: np.ndarray
    """Of every pair, in the order of the rows."""
    starts: np.ndarray
    """Where in `margins` each row's pairs begin."""

    def added_to(self, read: ReadRows) -> ReadRows:
        """Each token also gets the margin of its pair."""

        def with_reference(start: int, stop: int) -> dict[str, np.ndarray]:
            rows = read(start, stop)
            pair = self.starts[rows["row_ids"]][:, None] + pair_of(rows["segments"])
            return {**rows, "reference": self.margins[pair]}

        return with_reference


def score(
    program: StepProgram, weights: Weights, data: TrainingData, folder: Path, announce: Callable[[str], None]
) -> ReferenceScores:
    """Scores all pairs with `weights`, and keeps the result in `folder`. Every process must call it."""
    (count, read), rows = data.all_rows(), rows_per_batch(program.config)
    margins, pairs = [], []
    for number, read_batch in enumerate(in_batches(count, read, rows)):
        announce(f"scoring the reference from row {number * rows}")
        batch = program.place_batch(read_batch, rows)
        by_row, pairs_by_row = map(np.asarray, program.score_pairs(weights, batch))
        margins.append(by_row[np.arange(by_row.shape[1]) < pairs_by_row[:, None]])
        pairs.append(pairs_by_row)
    sizes = np.concatenate(pairs)[:count]
    scores = ReferenceScores(np.concatenate(margins), sizes.cumsum() - sizes)
    content = io.BytesIO()
    np.savez(content, margins=scores.margins, starts=scores.starts)
    coordination.all_processes().on_first(lambda: run_files.write(folder, FILE_NAME, content.getvalue()))
    return scores


def load(data: TrainingData, folder: Place) -> ReferenceScores:
    path = folder / FILE_NAME
    advice = f"To make the run's present weights the reference, add checkpoint.load={folder} with a new --out."
    with coordination.failing_together():
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(b"".join(path.blocks()))) as stored:
                scores = ReferenceScores(stored["margins"], stored["starts"])
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}, the scores of DPO's reference, cannot be read: {error}. {advice}") from None
        if len(scores.starts) != data.all_rows()[0]:
            raise InputError(f"{path} holds the scores of other rows than this run's. {advice}")
    return scores
