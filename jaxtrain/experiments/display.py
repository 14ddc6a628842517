"""A sweep's results on the terminal."""

from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxtrain.experiments import ranking
from jaxtrain.experiments.folder import TrialRow, measure_of

MOST_ROWS = 10
MEASURED = {
    "tokens_per_s_per_gpu": ("tokens/s/GPU", ",.0f"),
    "mfu": ("MFU", ".1%"),
    "peak_reserved_gib": ("GiB", ".1f"),
    "loss": ("loss", ".4f"),
    "eval_loss": ("held-out loss", ".4f"),
    "reward": ("reward", ".4f"),
    "eval_reward": ("held-out reward", ".4f"),
}
PREDICTED = {
    "predicted_tokens_per_s_per_gpu": ("tokens/s/GPU", ",.0f"),
    "predicted_mfu": ("MFU", ".1%"),
    "predicted_peak_gib": ("GiB", ".1f"),
}


def print_best(rows: list[TrialRow], predicted: bool) -> None:
    if predicted:
        fitting = [row for row in rows if row.get("predicted_fits")]
        fitting.sort(key=lambda row: -row["predicted_tokens_per_s_per_gpu"])
        _print_table("Fastest of those predicted to fit", fitting, PREDICTED)
        return
    measure, ranked = measure_of(rows), sorted((row for row in rows if row["rank"]), key=lambda row: row["rank"])
    _print_table("Fastest trials" if measure == ranking.SPEED else f"Best trials by {measure.title}", ranked, MEASURED)
    if ranked and measure != ranking.SPEED:
        for _, sentence in ranking.edges(rows, ranked[0], [key for key in ranked[0] if "." in key]):
            print(printable(sentence))


def count_outcomes(rows: list[TrialRow], predicted: bool) -> Counter[str]:
    return Counter(_outcome(row) if predicted else row["status"] for row in rows)


def _outcome(row: TrialRow) -> str:
    return {True: "predicted to fit", False: "predicted not to fit", None: row["status"]}[row.get("predicted_fits")]


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _print_table(title: str, rows: list[TrialRow], columns: dict[str, tuple[str, str]]) -> None:
    if not rows:
        return
    columns = {key: column for key, column in columns.items() if any(row.get(key) is not None for row in rows)}
    table = Table(box=None, pad_edge=False)
    table.add_column(title, overflow="fold")
    for heading, _ in columns.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows[:MOST_ROWS]:
        cells = ("" if row.get(key) is None else format(row[key], pattern) for key, (_, pattern) in columns.items())
        table.add_row(Text(printable(row["name"])), *cells)
    Console().print("", table, "")
