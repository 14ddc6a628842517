"""`kernels.json`: the winners of a run's races, so that a resume need not time them again."""

import dataclasses
import json
from typing import Self

FILE_NAME, VERSION = "kernels.json", 3
MOST_BYTES, MOST_OCCASIONS = 2**16, 64
Names = dict[str, str]
"""A method's name for each field of `Lineup`."""


@dataclasses.dataclass
class Record:
    latest: Names = dataclasses.field(default_factory=dict)
    """What the run last trained with."""
    by_occasion: dict[str, Names] = dataclasses.field(default_factory=dict)
    """By a digest of the GPUs, the layout and the candidates."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """The record only spares a timing, so one that cannot be read counts as empty."""
        try:
            found = json.loads(text)
            if found["version"] == 1:
                return cls({"attention": str(found["attention"])})
            if found["version"] == 2:
                names = {work.replace(" ", "_"): pick["name"] for work, pick in found["kernels"].items()}
                return cls({field: name.removeprefix("block ") for field, name in names.items()})
            return cls(dict(found["kernels"]), {key: dict(names) for key, names in found["occasions"].items()})
        except (ValueError, LookupError, TypeError, AttributeError):
            return cls()

    def encode(self) -> bytes:
        newest = dict(list(self.by_occasion.items())[-MOST_OCCASIONS:])
        return json.dumps({"version": VERSION, "kernels": self.latest, "occasions": newest}).encode() + b"\n"
