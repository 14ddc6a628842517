"""Does the best learning rate hold over an eightfold width? Two sweeps on Python's source, with muP and without.

usage: python -m benchmarks.mup FOLDER. It goes on where it stopped, and writes FOLDER/mup.png.
"""

import json
import math
import sys
from pathlib import Path

import altair as alt

from jaxtrain import viz
from jaxtrain.experiments import sweep

HEAD_DIM = 16
RATES = [2.0**power for power in range(-10, -4)]
BASE = {"model.layers": 2, "data.seq_len": 64, "data.holdout": 0.005, "checkpoint.every": 0}
BASE |= {"train.global_batch": 16, "train.steps": 400}
WIDTHS = {"With muP": (32, 64, 128, 256), "Without": (32, 256)}


def swept(folder: Path, widths: tuple[int, ...], mup: bool) -> viz.Results:
    runs = [
        {
            "name": f"hidden={it}",
            "model": {"hidden": it, "mlp": 3 * it} | dict.fromkeys(("heads", "kv_heads"), it // HEAD_DIM),
        }
        for it in widths
    ]
    folder.mkdir(parents=True, exist_ok=True)
    base = BASE | {"model.mup_base_hidden": widths[0] if mup else None}
    (file := folder / "sweep.yaml").write_text(
        json.dumps({"base": base, "runs": runs, "grid": {"optimizer.lr": RATES}})
    )
    sweep(file, folder)
    return viz.results(folder)


def main(folder: Path) -> int:
    panels, tables, moves = [], {}, []
    for index, (title, widths) in enumerate(WIDTHS.items()):
        results, best = swept(folder / str(index), widths, mup=not index), []
        for width in widths:
            rows = [row for row in results.where(**{"model.hidden": width}).rows if row["status"] == "ok"]
            best.append(float(min(rows, key=lambda row: row["eval_loss"])["optimizer.lr"]))
        moves.append(round(math.log2(max(best) / min(best))))
        print(f"{title}: the best rates are {dict(zip(widths, best, strict=True))}, {moves[-1]} grid steps apart.")
        picture = results.against("optimizer.lr")
        tables[title] = picture.tables["trials"]
        panels.append(picture.drawing.properties(data=alt.NamedData(title), title=title, width=380))
    both = alt.hconcat(*panels, title=alt.Title("Held-out loss against the learning rate")).resolve_scale(y="shared")
    viz.Picture(both, tables).save(folder / "mup.png", scale=1.5)
    return int(moves[0] > 1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
