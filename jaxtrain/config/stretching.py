"""The keys of `model.rope_scaling` whose defaults follow from the rest of the run."""

from collections.abc import Callable

from jaxtrain.errors import InputError
from jaxtrain.huggingface import architectures
from jaxtrain.settings.model import ModelConfig
from jaxtrain.settings.rope import KEYS_BY_TYPE
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import Settings

ORIGINAL = "original_max_positions"


def inherited(earlier: Settings, later: Settings) -> Settings:
    """What still holds of an earlier `rope_scaling` under a later one, which may be of another type."""
    old, new = earlier.get("type", "llama3"), later.get("type")
    if new in (None, old) or not all(kind in tuple(KEYS_BY_TYPE) for kind in (old, new)):
        return earlier
    shared = {"factor", *({ORIGINAL} & set(KEYS_BY_TYPE[old]))}
    return {key: value for key, value in earlier.items() if key in shared}


def with_stretch_defaults(config: Config, given: Settings, read_saved: Callable[[str], Config]) -> Config:
    """`given` is the `rope_scaling` that the user's files and overrides state."""
    stretch = config.model.rope_scaling
    if stretch and stretch.type == "yarn" and ORIGINAL not in stretch.model_fields_set:
        length = _parents_length(config, read_saved) if config.checkpoint.load else _imported_length(config.model)
        return _with(config, {ORIGINAL: length}) if length else config
    return with_longrope_factors(config, is_chosen="long" in given)


def with_longrope_factors(config: Config, is_chosen: bool) -> Config:
    """The long ones, if the rows need them. `is_chosen` says whether the user has set `rope_scaling.long`."""
    stretch = config.model.rope_scaling
    if stretch and stretch.type == "longrope" and config.data.seq_len > stretch.original_max_positions:
        if is_chosen and not stretch.long:
            raise InputError(
                f"data.seq_len={config.data.seq_len} exceeds the {stretch.original_max_positions} positions that "
                "longrope's short factors are for. model.rope_scaling.long=true would work."
            )
        return _with(config, {"long": True})
    return config


def _with(config: Config, keys: Settings) -> Config:
    assert config.model.rope_scaling
    return config.replace(model={"rope_scaling": config.model.rope_scaling.model_dump() | keys})


def _parents_length(config: Config, read_saved: Callable[[str], Config]) -> int:
    """The context that the parent's weights know without any stretching."""
    folder = config.checkpoint.load_from()[0]
    try:
        # It may name one checkpoint, in a store or in a run's folder.
        files = [run / "config.yaml" for run in (folder, folder.parent, folder.parent.parent)]
        parent = read_saved(str(next((file for file in files if file.exists()), files[0])))
        if stretch := parent.model.rope_scaling:
            if stretch.type != "linear":
                return stretch.original_max_positions
            return max(round(parent.data.seq_len / stretch.factor), _imported_length(parent.model), 1)
        return max(parent.data.seq_len, _imported_length(parent.model))
    except InputError as error:
        raise InputError(
            f"model.rope_scaling.{ORIGINAL} defaults to the context length of checkpoint.load={config.checkpoint.load}"
            f", which cannot be found out: {error}\nSet that key, as in model.rope_scaling.{ORIGINAL}=4096."
        ) from None


def _imported_length(model: ModelConfig) -> int:
    if not model.init_from:
        return 0
    length = architectures.context_of(model.init_from)
    stretch = architectures.architecture_of(model.init_from)["rope_scaling"]
    if stretch is None:
        return length
    return round(length / stretch["factor"]) if stretch["type"] == "linear" else stretch[ORIGINAL]
