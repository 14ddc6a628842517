import pytest

from jaxtrain.config import Config, load_config
from jaxtrain.errors import InputError
from jaxtrain.monitoring.summary import default_folder
from jaxtrain.settings import versions
from jaxtrain.settings.section import Section
from jaxtrain.settings.training import TrainConfig


class LaterSection(Section):
    rank: int = 0
    alpha: float = 1.0


class LaterTrain(TrainConfig):
    later: float = 0.0


class LaterConfig(Config):
    train: LaterTrain = LaterTrain()
    section: LaterSection = LaterSection()


def identity(config):
    return versions.identity(config, config.model_dump(mode="json"))


def test_a_later_key_names_a_run_only_when_it_is_set():
    today = load_config("model.preset=llama3-8b", "train.seed=3")
    settings, name = today.model_dump(mode="json"), identity(today)
    assert identity(LaterConfig.model_validate(settings)) == name
    changed = LaterConfig.model_validate(settings | {"train": settings["train"] | {"later": 1}, "section": {"rank": 8}})
    assert identity(changed) == name | {"train": name["train"] | {"later": 1}, "section": {"rank": 8}}


def test_older_versions_open_and_others_are_refused_by_name():
    assert load_config({"version": 1}) == load_config("version=2") == load_config("version=3") == load_config()
    with pytest.raises(InputError, match=r"version=4: .*up to 3\. Upgrade"):
        load_config({"version": 4})
    for version in (0, -1, True, "new", None):
        with pytest.raises(InputError, match="version=3 would work"):
            load_config({"version": version})


def test_a_default_of_the_release_that_is_now_spelt_out_names_the_same_folder():
    assert default_folder(load_config("checkpoint.every_minutes=0"), "data") == default_folder(load_config(), "data")
