"""The known objectives: those in this folder, and those that the user's code adds. A config never causes an import."""

import functools
import importlib
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from jaxtrain.errors import InputError, suggest
from jaxtrain.objectives.objective import BATCH_KEYS, TOKEN_WEIGHTS, USUAL, Column, Objective, RowKind
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Section

Registered = TypeVar("Registered", bound=type[Objective])
_built_in: dict[str, type[Objective]] = {}
_users: dict[str, type[Objective]] = {}


def register(kind: Registered) -> Registered:
    """Makes a subclass of `Objective` known to every command. It takes the place of any other of its name."""
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise InputError(f"register takes a subclass of Objective, not {kind!r}. Write @register above the class.")
    name, settings, what = vars(kind).get("name"), kind.settings, f"the objective {kind.__name__}"
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise InputError(f'{what} needs a name of letters, digits, _ and -. name = "mine" would work.')
    if kind.rows not in USUAL:
        raise InputError(f"{what} has rows = {kind.rows!r}. {' or '.join(map(repr, USUAL))} would work.")
    if settings and not (isinstance(settings, type) and issubclass(settings, Section)):
        raise InputError(f"the settings of {what} must be a subclass of jaxtrain.objectives.Section.")
    if settings and is_taken(name):
        raise InputError(f'{what} cannot call its section {name}, which a config uses. name = "my_{name}" would work.')
    (_built_in if is_built_in(kind) else _users)[name] = kind
    return kind


def is_taken(section: str) -> bool:
    return section in Config.model_fields or hasattr(Config, section)


def is_built_in(kind: type[Objective]) -> bool:
    return kind.__module__.startswith(f"{__package__}.")


def source_of(kind: type[Objective]) -> str:
    """What `--import` would name: its file, without the folder, which may differ between machines."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file).name if file else "FILE"


@functools.cache
def _import_built_in() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")


def all_objectives() -> dict[str, type[Objective]]:
    _import_built_in()
    return _built_in | _users


def find_objective(name: str) -> type[Objective]:
    if name not in (known := all_objectives()):
        raise InputError(
            f"train.objective={name} is not a known objective. {suggest(name, known)} "
            "If it is your own, add --import with its file."
        )
    return known[name]


def rows_for(name: str) -> RowKind:
    """The kind of rows that an objective takes. For the names that a token store records, this imports no JAX."""
    usual = next((rows for rows, its_name in USUAL.items() if its_name == name and name not in _users), None)
    return usual or find_objective(name).rows


def takes_pairs(config: Config) -> bool:
    return rows_for(config.train.objective) == "pairs"


def rows_hold_many_documents(config: Config) -> bool:
    """A pair is two documents, packed or not."""
    return config.data.rows_hold_many_documents or takes_pairs(config)


def objective_of(config: Config) -> Objective:
    """A new instance of `train.objective`. Raises InputError if the config does not suit it."""
    kind, train = find_objective(config.train.objective), config.train
    for other in reversed(_built_in.values()):
        for key in set(other.train_keys) - set(kind.train_keys):
            if getattr(train, key) != type(train).model_fields[key].default:
                raise InputError(f"train.{key} has no effect without the built-in train.objective={other.name}.")
    objective = kind(config, _options(kind, config))
    for rows in (it for it in config.data.batch_sizes(train.global_batch) if it % objective.repeats):
        raise InputError(
            f"train.objective={kind.name} fills {objective.repeats} rows from each prompt, which does not divide a "
            f"batch of {rows}. train.global_batch={rows + -rows % objective.repeats} would work."
        )
    for name, column in objective.columns.items():
        if problem := _fault_of(name, column):
            raise InputError(f"the column {name} of train.objective={kind.name} {problem} would work.")
    return objective


def forwards_of(config: Config) -> int:
    """Forward passes over a step's rows, counting the one that trains."""
    return objective_of(config).forwards + config.model.counts_load_first


def _options(kind: type[Objective], config: Config) -> Any:
    """A saved config, or one that was loaded before a notebook's cell ran again, holds a section of another class."""
    sections = type(config).model_fields.keys() - Config.model_fields.keys()
    if sections != ({kind.name} if kind.settings else set()):
        raise InputError(
            f"this config was not loaded for train.objective={kind.name}, and Config.replace cannot add or drop an "
            f'objective\'s section. load_config(..., "train.objective={kind.name}") would work.'
        )
    if not kind.settings:
        return None
    section = getattr(config, kind.name)
    try:
        hash(section)  # Configs are the keys of caches.
        return section if type(section) is kind.settings else kind.settings.model_validate(section.model_dump())
    except TypeError:
        raise InputError(f"the settings of {kind.name} hold a list or a dict. A tuple would work.") from None
    except ValidationError:
        raise InputError(f"the settings of train.objective={kind.name} have changed. Load the config again.") from None


def _fault_of(name: str, column: Column) -> str | None:
    if name in (*BATCH_KEYS, TOKEN_WEIGHTS, "row_ids", "fields") or not name.isidentifier():
        return "has a name that the rows use, or that is no identifier. Another name"
    if not isinstance(column, Column):
        return "is no Column. Column()"
    if column.scored and (np.dtype(column.dtype) != np.int32 or len(column.shape) != 1):
        return "is scored, so it must hold a list of ids for each token. Column(np.int32, (8,), scored=True)"
    if not column.shape and np.dtype(column.dtype) not in (np.int32, np.float32):
        return f"is of {np.dtype(column.dtype)}. np.float32 or np.int32"
    return None
