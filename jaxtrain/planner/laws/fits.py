"""Least-squares fits with 95% intervals: the loss to parameters and tokens, and any quantity to a power of compute."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

LEVEL = 0.95
DRAWS = 400
# The law has five parameters, and one more point is the least that shows the noise.
FEWEST_RUNS, FEWEST_VALUES = 6, 3
_EXPONENTS = 0.01, 2.0


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, pattern: str) -> str:
        return f"{self.value:{pattern}} ({self.low:{pattern}} to {self.high:{pattern}})"


@dataclasses.dataclass(frozen=True)
class LossLaw:
    """L = E + A / parameters^α + B / tokens^β, as in Hoffmann et al. (arXiv:2203.15556)."""

    terms: np.ndarray
    """[1 + draws, 5]: E, A, α, B and β of the fit, and then of its refits to simulated ladders."""
    noise: float
    """The relative scatter of a run around the law."""

    @property
    def estimates(self) -> dict[str, Estimate]:
        return dict(zip(("E", "A", "alpha", "B", "beta"), map(_estimate, self.terms.T), strict=True))

    def loss(self, parameters: float, tokens: float) -> Estimate:
        floor, a, alpha, b, beta = self.terms.T
        return _estimate(floor + a * parameters**-alpha + b * tokens**-beta)

    def best_parameters(self, parameters: float, tokens: float) -> Estimate:
        """For the least loss at the same product of parameters and tokens."""
        _, a, alpha, b, beta = self.terms.T
        logs = (np.log(alpha * a / (beta * b)) + beta * np.log(parameters * float(tokens))) / (alpha + beta)
        return _estimate(np.exp(logs.clip(0, np.log(parameters * float(tokens)))))


def fit_loss(parameters: np.ndarray, tokens: np.ndarray, losses: np.ndarray) -> LossLaw:
    """On the losses' logarithms. The intervals are a parametric bootstrap's, whose noise is itself drawn."""
    from scipy import optimize  # It is slow to import, and every run loads the planner.

    # About the ladder's middle, each term's size and exponent are nearly independent.
    logs = np.log([parameters, tokens])
    middle = logs.mean(1)
    n, d = logs - middle[:, None]

    def predicted(x: np.ndarray) -> np.ndarray:
        return x[0] + x[1] * np.exp(-x[2] * n) + x[3] * np.exp(-x[4] * d)

    def jacobian(x: np.ndarray) -> np.ndarray:
        of_n, of_d = np.exp(-x[2] * n), np.exp(-x[4] * d)
        return (np.array([n**0, of_n, -x[1] * n * of_n, of_d, -x[3] * d * of_d]) / predicted(x)).T

    least, most = _EXPONENTS
    bounds = [0, 1e-9, least, 1e-9, least], [np.inf, np.inf, most, np.inf, most]

    def solved(observed: np.ndarray, start: np.ndarray) -> Any:
        return optimize.least_squares(lambda x: np.log(predicted(x) / observed), start, jacobian, bounds)

    third = losses.mean() / 3
    starts = (np.array([third, third, alpha, third, beta]) for alpha in (0.1, 0.6) for beta in (0.1, 0.6))
    best = min((solved(losses, start) for start in starts), key=lambda it: it.cost)
    freedom, random = len(losses) - len(best.x), np.random.default_rng(0)
    noises = np.sqrt(2 * best.cost / random.chisquare(freedom, (DRAWS // 2, 1))).clip(max=1)
    errors = noises * random.standard_normal((DRAWS // 2, len(losses)))
    simulated = predicted(best.x) * np.exp(np.concatenate([errors, -errors]))  # In pairs, so that they favour no side.
    terms = np.array([best.x, *(solved(each, best.x).x for each in simulated)])
    terms[:, 0] = terms[:, 0].round(8)  # The solver only nears its bound of 0.
    terms[:, [1, 3]] *= np.exp(terms[:, [2, 4]] * middle)
    return LossLaw(terms, float(np.sqrt(2 * best.cost / freedom)))


def _estimate(draws: np.ndarray) -> Estimate:
    low, high = np.quantile(draws[1:], [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return Estimate(float(draws[0]), float(min(low, draws[0])), float(max(high, draws[0])))


@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """A straight line through logarithms, with Student's intervals."""

    flops: np.ndarray
    values: np.ndarray
    least_noise: float = 0.0
    """In the logarithm. Optima that are read off a grid are no surer than its steps, however well they line up."""

    @property
    def exponent(self) -> Estimate:
        slope, margin = self._line[0], self._margin / self._spread**0.5
        return Estimate(slope, slope - margin, slope + margin)

    def at(self, flops: float) -> Estimate:
        """The interval is that of the line, and of one more run's scatter around it."""
        distance = np.log(flops) - np.log(self.flops).mean()
        middle = np.polyval(self._line, np.log(flops))
        margin = self._margin * np.sqrt(1 + 1 / len(self.flops) + distance**2 / self._spread)
        return Estimate(*np.exp(np.clip([middle, middle - margin, middle + margin], -700, 700)).tolist())

    @property
    def _line(self) -> tuple[float, float]:
        slope, intercept = np.polyfit(np.log(self.flops), np.log(self.values), 1)
        return float(slope), float(intercept)

    @property
    def _spread(self) -> float:
        return float(np.log(self.flops).var() * len(self.flops))

    @property
    def _margin(self) -> float:
        from scipy.special import stdtrit

        errors, freedom = np.log(self.values) - np.polyval(self._line, np.log(self.flops)), len(self.flops) - 2
        noise = max(np.sqrt(errors @ errors / freedom), self.least_noise)
        return float(stdtrit(freedom, (1 + LEVEL) / 2) * noise)
