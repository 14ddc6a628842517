"""A place where a model breaks the one rule, and the words for it: what the line does, the rule, and the remedy."""

import dataclasses
from typing import Literal, NamedTuple

from jaxtrain.tracing.sources import Line

# `tp` splits the tokens into pieces between the blocks, and the `features` inside them: heads and MLP columns.
Mixed = Literal["rows", "tokens", "piece", "features", "both", "experts", "expert rows", "recurring heads"]


class _Words(NamedTuple):
    things: str
    rule: str
    remedies: dict[str, str]
    """By the operation at fault, or else by the fault's cause. That of `mixes` serves for all others."""


_THROUGH_OPS = (
    "Multiply by a weight that has a `heads` or `mlp` axis with `ops.project_in` or `ops.project_out`, never with `@`."
)
_ANY_NUMBER = "Reshape with -1 for the number of heads, and `model.head_dim` for their width."
_WORDS: dict[Mixed, _Words] = {
    "rows": _Words(
        "the rows of a micro-batch",
        "treat each row by itself, since the layout decides which rows share a micro-batch",
        {
            "mixes": "Leave the first axis out of sums, sorts and scans.",
            "fails": "Take the number of rows from the input's shape.",
        },
    ),
    "tokens": _Words(
        "tokens",
        "treat each token by itself, since it may be given only some of a row's",
        {
            "mixes": "Mix tokens with `ops.attend` or `ops.recur`.",
            "depends on size": "Mix tokens with `ops.attend`, and take a token's place from `ops.positions`.",
        },
    ),
    "piece": _Words(
        "tokens",
        "treat each token of its input by itself, since a `tp` rank is given only a piece of the sequence",
        {"mixes": "Do this to a result of `ops.project_in`, which joins the pieces, as `ops.positions` does."},
    ),
    "features": _Words(
        "heads or MLP columns",
        "treat each head and MLP column by itself, since a `tp` rank has only some of them",
        {
            "mixes": "Sum over them with `ops.sum_over`, and divide by the full width from `sizes` for a mean.",
            "dot_general": _THROUGH_OPS,
            "reshape": _ANY_NUMBER,
            **dict.fromkeys(["split", "slice"], "Give each part a weight of its own."),
            "fails": f"{_ANY_NUMBER} A weight for them needs their axis, as in `weight(sizes, 'heads')`.",
            "depends on size": "Take the full width from `sizes`, and make a number for each head a weight.",
        },
    ),
    "both": _Words(
        "a `tp` rank's tokens with its share of the heads or of the MLP",
        "keep a `tp` rank's piece of the sequence away from the weights that `tp` splits",
        {"mixes": _THROUGH_OPS},
    ),
    "experts": _Words(
        "experts",
        "leave weights with an `expert` axis alone, since an `ep` rank has only some of the experts",
        {"mixes": "Put them in a module that `ops.run_experts` calls, and use them through its `ops`."},
    ),
    "recurring heads": _Words(
        "heads in the step of `ops.recur`",
        "treat each head of a recurrence by itself, since a `cp` rank runs only some of them",
        {
            "mixes": "Do that before or after `ops.recur`.",
            "fails": "Give `ops.recur` every array and weight that has heads, and take their number from those.",
        },
    ),
    "expert rows": _Words(
        "the rows that an expert is given",
        "treat each row of an expert's input by itself, since those are whichever tokens chose it",
        {"mixes": "Mix tokens before or after the experts."},
    ),
}
# What an operation was given, if that is all that is wrong, and what it needs.
_MISPLACED = {
    "report": "reports something other than a sum over its own tokens. Give `ops.report` such a sum, as in "
    "`(value * ops.is_token).sum()`.",
    "gather": "gives `project_in` or `gather` something other than this rank's piece of the sequence, as "
    "[rows, tokens, width]. Call them on the layer's input, or on what `project_out` returns.",
    "project_out": "gives `project_out` no share of the heads or of the MLP's width. Use `ops.project` for a weight "
    "without a `heads` or `mlp` axis.",
    "sum_over": "gives `sum_over` no sum over this rank's share of that axis. Name the axis that was summed, and "
    "sum over `sequence` only what has the length of the layer's input.",
    "run_experts": "is in an expert that does more after its `project_out`, whose result `tp` has yet to sum. Do that "
    "outside the experts.",
    "output": "returns its rows, tokens or heads in another order than it was given them. Use `swapaxes`, not "
    "`reshape`, to exchange two axes, and make joined arrays separate values of the stream.",
    "recur": "gives `ops.recur` an array that is not [rows, tokens, heads, ...], or a step that uses an array of the "
    "layer's without being given it.",
}


@dataclasses.dataclass(frozen=True)
class Fault:
    mixed: Mixed
    cause: str
    """One of `split_rules.Wrong`'s, `fails`, or `does not divide`."""
    part: str
    """The name of the group of layers, `embed` or `final_norm`."""
    line: Line | None
    detail: str = ""
    """The error, if it fails; otherwise the operation or the primitive at fault."""

    def __str__(self) -> str:
        return f"{self.line or f'`{self.part}`'} {self._deed.partition('. ')[0]}"

    def explained(self) -> str:
        """In a few lines."""
        words, place = _WORDS[self.mixed], self.line.quoted() if self.line else f"  `{self.part}`"
        if self._is_misplaced or self.cause == "does not divide":
            return f"{place}\nThis {self._deed}"
        remedy = next(words.remedies[key] for key in (self.detail, self.cause, "mixes") if key in words.remedies)
        error = (
            f". Tried with another, it gave {self.detail.splitlines()[0].rstrip('.')}" if self.cause == "fails" else ""
        )
        return f"{place}\nThis {self._deed}{error}.\nOutside `ops`, a layer must {words.rule}. {remedy}"

    @property
    def _is_misplaced(self) -> bool:
        return self.cause == "misplaced" and self.detail.partition(" ")[0] in _MISPLACED

    @property
    def _deed(self) -> str:
        things = _WORDS[self.mixed].things
        if self._is_misplaced:
            return _MISPLACED[self.detail.partition(" ")[0]]
        if self.cause == "does not divide":
            return (
                f"gives `ops.recur` {self.detail} heads on each `tp` rank. `cp` splits those, so it must divide them."
            )
        if self.cause == "gradient":
            return f"has a hand-written gradient that mixes {things}"
        if self.mixed == "both":
            return f"combines {things}"
        if self.cause == "fails":
            return f"works only for some numbers of {things.removeprefix('the ')}"
        return (
            f"depends on the number or the order of {things}" if self.cause == "depends on size" else f"mixes {things}"
        )
