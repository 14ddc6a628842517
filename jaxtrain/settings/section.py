"""The base of every config section, and the number types they share."""

import contextlib
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

LARGEST_INTEGER = 2**63 - 1
LONGEST_AXIS = 1 << 24
Settings = dict[str, Any]
"""Keys and values that no `Section` has checked, as a YAML or JSON file gives them."""


class Section(BaseModel):
    """Immutable, hashable and strict about unknown keys. A field's docstring is its entry in the reference."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_empties_a_list(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        return given | {key: () for key in given if given[key] is None and key in fields and fields[key].default == ()}


class Unread(Section):
    """Any keys, as they were saved. It stands in for a section whose class is in the user's code."""

    model_config = ConfigDict(extra="allow")


def by_dotted_key(sections: Settings) -> Settings:
    """A config's values by `section.key`. What is in no section, such as `mesh`, keeps its name."""
    flat: Settings = {}
    for name, section in sections.items():
        flat |= {f"{name}.{key}": it for key, it in section.items()} if isinstance(section, dict) else {name: section}
    return flat


def _as_number(value: Any) -> Any:
    """Reads `1e9`, which YAML and the command line both leave as text, and refuses `true` for 1."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Count = Annotated[int, Field(ge=0, le=LARGEST_INTEGER), BeforeValidator(_as_number)]
Size = Annotated[int, Field(ge=1, le=LARGEST_INTEGER), BeforeValidator(_as_number)]
Length = Annotated[int, Field(ge=1, le=LONGEST_AXIS), BeforeValidator(_as_number)]
"""Of an array's axis."""
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_as_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_as_number)]
