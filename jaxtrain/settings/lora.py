"""The `lora` section, and what a run's settings say about which weights train."""

import dataclasses
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from jaxtrain.errors import InputError
from jaxtrain.settings import number_ranges
from jaxtrain.settings.patterns import as_patterns
from jaxtrain.settings.section import Count, Positive, Section


class LoraConfig(Section):
    """Low-rank adapters, which train while all of the model's own weights stay as they are."""

    rank: Annotated[Count, Field(le=1 << 16)] = 0
    """Of each adapter; with 0 there are none."""
    alpha: Positive | None = None
    """An adapter's output is scaled by `alpha` / `rank`. By default it equals `rank`."""
    targets: tuple[str, ...] = ()
    """Patterns of the weights that get one, in our names or in those of `transformers`, such as `q_proj,v_proj`. By
    default, all the layers' matrices but the routed experts' and Mamba-2's last."""
    tokens: number_ranges.Ranges | None = None
    """Ids whose rows of the embedding and the head train too, as `2,100-120`, or `[]` for none. By default, those of
    [added and untrained tokens](tuning.md#rows-of-tokens)."""
    init_from: str | None = None
    """A folder saved by PEFT, which gives the first adapters and the other keys."""

    _read_targets = field_validator("targets", mode="before")(as_patterns)

    @field_validator("tokens", mode="before")
    @classmethod
    def _read_tokens(cls, value: Any) -> Any:
        return None if value is None else number_ranges.read_ranges("lora.tokens", value, 0, "a token's id")

    @field_serializer("tokens")
    def _write_tokens(self, ranges: Any) -> Any:
        return None if ranges is None else number_ranges.written(ranges)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.rank and not self.init_from and (self.alpha or self.targets or self.tokens):
            raise InputError(
                "lora.alpha, lora.targets and lora.tokens have no effect without lora.rank. lora.rank=16 would work, "
                "as would setting them to null."
            )
        return self

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha and self.rank else 1.0


@dataclasses.dataclass(frozen=True)
class Tuning:
    rank: int = 0
    scale: float = 1.0
    targets: tuple[str, ...] = ()
    freeze: tuple[str, ...] = ()
    tokens: number_ranges.Ranges = ()

    def goes_on_from(self, earlier: "Tuning") -> bool:
        """Whether it trains all that did, and at most the rows of more tokens."""
        has_all_tokens = number_ranges.joined(self.tokens + earlier.tokens) == self.tokens
        return has_all_tokens and dataclasses.replace(earlier, tokens=self.tokens) == self
