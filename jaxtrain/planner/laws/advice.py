"""The batch and the learning rate for a budget, by a published law or by a ladder's fit."""

import dataclasses
import math

from jaxtrain.config import Config
from jaxtrain.families.registry import blueprint_of
from jaxtrain.parallel.traced.flops import attention_flops_by_window, layer_weights_per_token
from jaxtrain.planner import display
from jaxtrain.planner.laws.fits import Estimate
from jaxtrain.planner.laws.ladder import KNOBS, Ladder, training_flops
from jaxtrain.text import amount

LAW = "DeepSeek LLM (arXiv:2401.02954, equation 1)"
FITTED_FLOPS = (1e17, 2e19)
CHECKED_FLOPS = 1e20
# Its authors trained their 67B model on 2T tokens with the law's values.
USED_FLOPS = 1e24


@dataclasses.dataclass(frozen=True)
class Hyperparameters(display.Displayed):
    tokens: int
    flops: float
    """As the law counts them. The published one has no embedding or head, and attention without its mask."""
    batch_tokens: float
    global_batch: int
    """The power of two nearest to `batch_tokens / seq_len`."""
    lr: float
    validity: str
    source: str = LAW
    intervals: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    """Of a ladder's fit: any of `lr`, `batch_tokens`, `loss` and `best_parameters`, each with its 95% interval."""
    extrapolation: dict[str, float] = dataclasses.field(default_factory=dict)
    """The `flops`, `parameters` and `tokens` over the ladder's nearest; 1 inside its range."""

    def blocks(self) -> list[display.Paragraph]:
        return [
            f"For {self.tokens:.3g} tokens ({self.flops:.2g} FLOPs), the scaling law of {self.source} gives "
            f"{self.batch_tokens:.2g} tokens a step:",
            display.Code(f"train.global_batch={self.global_batch} optimizer.lr={self.lr:.2g}"),
            *self.validity.splitlines(),
        ]


def by_published_law(config: Config, tokens: int) -> Hyperparameters:
    model, length = config.model, config.data.seq_len
    attention = sum(attention_flops_by_window(model, length).values())
    flops = tokens * (6 * layer_weights_per_token(model, length) + 3 * attention * length)
    batch = 0.2920 * flops**0.3271
    if flops < FITTED_FLOPS[0] or flops > USED_FLOPS:
        verdict = "This budget is outside that range"
    else:
        verdict = "This budget is within the checked range" if flops <= CHECKED_FLOPS else "This is an extrapolation"
    unlike = ["experts"] * bool(model.experts) + ["Muon"] * (config.optimizer.name == "muon")
    unlike += ["muP"] * bool(model.mup_base_hidden)
    validity = (
        f"It was fitted to dense models with AdamW from {FITTED_FLOPS[0]:.0e} to {FITTED_FLOPS[1]:.0e} FLOPs, checked "
        f"at {CHECKED_FLOPS:.0e} and used up to about {USED_FLOPS:.0e}. {verdict}"
        + (f"; the law says nothing of {' or '.join(unlike)}." if unlike else ".")
    )
    return Hyperparameters(tokens, flops, batch, _rows(batch, length), 0.3118 * flops**-0.125, validity)


def by_ladder(config: Config, tokens: int, ladder: Ladder) -> Hyperparameters:
    parameters, flops = blueprint_of(config.model).parameter_count, training_flops(config, tokens)
    intervals = {knob: law.at(flops) for knob, law in ladder.laws.items()}
    lines = [f"The {KNOBS[knob]}'s 95% interval is {it.low:.2g} to {it.high:.2g}." for knob, it in intervals.items()]
    nearest = min(ladder.rungs, key=lambda it: abs(math.log(it.flops / flops)))
    chosen = {"lr": config.optimizer.lr, "batch_tokens": config.train.global_batch * config.data.seq_len}
    for knob, title in KNOBS.items():
        chosen[knob] = intervals[knob].value if knob in intervals else getattr(nearest, knob) or chosen[knob]
        if knob not in intervals:
            lines.append(f"The ladder gives no law for the {title}, so it is that of its nearest run.")
    if ladder.loss:
        intervals["loss"] = ladder.loss.loss(parameters, tokens)
        intervals["best_parameters"] = best = ladder.loss.best_parameters(parameters, tokens)
        lines.append(
            f"It predicts a {ladder.measure} of {intervals['loss']:.3f}. The same compute would go furthest with "
            f"{amount(round(best.value))} parameters ({amount(round(best.low))} to {amount(round(best.high))}) and "
            f"{amount(round(parameters * tokens / best.value))} tokens."
        )
    planned = {"flops": flops, "parameters": parameters, "tokens": tokens}
    factors = {key: _beyond(value, [getattr(it, key) for it in ladder.rungs]) for key, value in planned.items()}
    rows = _rows(chosen["batch_tokens"], config.data.seq_len)
    validity, source = "\n".join([*lines, _describe_reach(factors)]), f"the ladder in {ladder.source}"
    return Hyperparameters(
        tokens, flops, chosen["batch_tokens"], rows, chosen["lr"], validity, source, intervals, factors
    )


def _rows(batch_tokens: float, length: int) -> int:
    return 2 ** max(round(math.log2(batch_tokens / length)), 0)


def _beyond(value: float, known: list[float]) -> float:
    return value / min(max(value, min(known)), max(known))


def _describe_reach(factors: dict[str, float]) -> str:
    outside = [
        f"{it:,.3g} times the ladder's most {key}" if it > 1 else f"1/{1 / it:,.3g} of the ladder's least {key}"
        for key, it in ((key.replace("flops", "FLOPs"), it) for key, it in factors.items())
        if abs(it - 1) > 0.01
    ]
    if not outside:
        return "This lies within the ladder's range."
    return f"This extrapolates to {', '.join(outside)}. The intervals hold only if the laws keep their form that far."
