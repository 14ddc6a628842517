"""Show a run's first rows as the model will get them, with the tokens that carry a loss marked."""

import dataclasses
import html
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from jaxtrain.cli import command, config_from, run_parser
from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.job import user_code
from jaxtrain.objectives.objective import TOKEN_WEIGHTS
from jaxtrain.objectives.registry import takes_pairs
from jaxtrain.text import without_controls

if TYPE_CHECKING:
    from jaxtrain.data import Tokenizer, TrainingData

DEFAULT_ROWS = 3
MOST_ROWS = 10_000
_STYLE = "background:#2da44e40;border-bottom:2px solid #2da44e"


@dataclasses.dataclass(frozen=True)
class Document:
    """A document, or as much of one as a row holds."""

    title: str
    ids: list[int]
    has_loss: list[bool]
    pieces: list[tuple[str, bool]]
    """Its text, cut wherever the loss begins or ends, and whether each piece carries one."""


@dataclasses.dataclass(frozen=True)
class ShownRow:
    documents: list[Document]
    padding: int


@dataclasses.dataclass(frozen=True, repr=False)
class Preview:
    summary: list[str]
    rows: list[ShownRow]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def text(self, colour: bool = False) -> str:
        if colour:  # Underlined too, so that spaces show, and for those who cannot tell the colour.
            return self._lay_out(without_controls, "\x1b[4;32m{}\x1b[0m".format, "\x1b[1m{}\x1b[0m".format)
        return self._lay_out(without_controls, "«{}»".format, str)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        body = self._lay_out(
            lambda text: html.escape(without_controls(text)),
            f'<span style="{_STYLE}">{{}}</span>'.format,
            "<b>{}</b>".format,
        )
        return f'<pre style="white-space:pre-wrap">{body}</pre>'

    def _lay_out(self, escape: Callable[[str], str], mark: Callable[[str], str], heading: Callable[[str], str]) -> str:
        lines = [*map(escape, self.summary), "", f"Tokens {mark('marked like this')} carry a loss; ↵ is a line end."]
        for number, row in enumerate(self.rows, 1):
            for document in row.documents:
                counts = f"a loss on {sum(document.has_loss):,} of {len(document.ids):,} tokens"
                pieces = ((escape(text).replace("\n", "↵\n"), has_loss) for text, has_loss in document.pieces)
                lines += ["", heading(f"Row {number}, {document.title}: {counts}")]
                lines.append("".join(mark(text) if has_loss else text for text, has_loss in pieces).removesuffix("\n"))
            lines += ["", heading(f"Row {number} ends in padding: {row.padding:,}")] * bool(row.padding)
        return "\n".join(lines)


def preview(config: Config, rows: int = DEFAULT_ROWS) -> Preview:
    """The first rows of a run, and what it would say of its data. Print it, or show it in a notebook."""
    if not 1 <= rows <= MOST_ROWS:
        raise InputError(f"--rows is {rows}, and must be from 1 to {MOST_ROWS}.")
    from jaxtrain.data import Sources, open_eval_data, open_training_data
    from jaxtrain.engine.running.settling import settle_new_run

    sources, summary = Sources(config), list[str]()
    config = settle_new_run(config, sources, summary.append)
    data, held_out = open_training_data(config, sources), open_eval_data(config, sources)
    summary += [f"tokenizer: {data.tokenizer.name}", *data.summary(data.total_steps())]
    summary += [f"{name} (held out): {note}" for name, source in held_out.items() for note in source.notes]
    return Preview(
        summary,
        [_row(arrays, data.tokenizer, takes_pairs(config)) for arrays in itertools.islice(_rows_of(data), rows)],
    )


def _rows_of(data: "TrainingData") -> Iterator[dict[str, Any]]:
    position = data.start()
    for step in itertools.count(1):
        plan = data.plan(step, position)
        for index in range(0 if data.skips(step) else plan.rows):
            yield {name: values.tolist()[0] for name, values in plan.read(index, index + 1).items()}
        position = plan.next_position


def _row(arrays: dict[str, Any], tokenizer: "Tokenizer", are_pairs: bool) -> ShownRow:
    documents = []
    weights = arrays.get(TOKEN_WEIGHTS, [1] * len(arrays["inputs"]))
    columns = zip(arrays["segments"], arrays["inputs"], arrays["targets"], weights, strict=True)
    for segment, group in itertools.groupby((column for column in columns if column[0]), key=lambda column: column[0]):
        _, inputs, targets, weights = zip(*group, strict=True)
        # Each position predicts the next token, so a row's last token is only among the targets.
        ids = [*inputs, *targets[-1:] * (targets[-1] >= 0)]
        has_loss = [False, *(target >= 0 and weight != 0 for target, weight in zip(targets, weights, strict=True))][
            : len(ids)
        ]
        side = "chosen" if segment % 2 else "rejected"
        title = f"pair {(segment + 1) // 2}, {side}" if are_pairs else f"document {segment}"
        if (used := {weight for target, weight in zip(targets, weights, strict=True) if target >= 0}) - {1}:
            title += f", weighted by {min(used):g}" + f" to {max(used):g}" * (len(used) > 1)
        documents.append(Document(title, ids, has_loss, _pieces(ids, has_loss, tokenizer)))
    return ShownRow(documents, arrays["segments"].count(0))


def _pieces(ids: list[int], has_loss: list[bool], tokenizer: "Tokenizer") -> list[tuple[str, bool]]:
    pieces, start, shown = [], 0, 0
    knows_all = max(ids) < tokenizer.vocab_size
    for flag, run in itertools.groupby(has_loss):
        stop = start + len(list(run))
        if knows_all:
            # From the beginning each time: a space or a character may span the cut.
            text = tokenizer.decode(ids[:stop], special_tokens=True)
            text = text.rstrip("\ufffd") if stop < len(ids) else text
            pieces.append((text[shown:], flag))
            shown = max(shown, len(text))
        else:
            pieces.append(("".join(f"[{token}]" for token in ids[start:stop]), flag))
        start = stop
    return pieces


@command
def main(argv: Sequence[str] | None = None) -> int:
    parser = run_parser("preview", __doc__)
    parser.add_argument("--rows", type=int, default=DEFAULT_ROWS, help=f"how many to show (default: {DEFAULT_ROWS})")
    parser.add_argument("--json", action="store_true", help="print one JSON document, with the token ids")
    args = parser.parse_intermixed_args(argv)
    user_code.import_all(args.imports)
    shown = preview(config_from(args), args.rows)
    if args.json:
        print(json.dumps(shown.to_json()))
        return 0
    text = shown.text(colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


if __name__ == "__main__":
    sys.exit(main())
