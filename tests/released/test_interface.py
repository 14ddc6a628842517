"""Programs written against release 0.1.0 keep working. make.py listed its documented names, flags and keys."""

import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

from jaxtrain.config import load_config

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


@pytest.mark.parametrize(("name", "released"), RELEASED["names"].items(), ids=list(RELEASED["names"]))
def test_a_released_name_takes_the_calls_that_it_took(name, released):
    module, member = name.split(":")
    value = getattr(importlib.import_module(module), member)
    if released is None:
        return
    signature, parameters = inspect.signature(value), [entry.split() for entry in released]
    in_order = [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]
    assert list(signature.parameters)[: len(in_order)] == in_order
    signature.bind_partial(*in_order)
    signature.bind(**{name: None for name, kind, _ in parameters if "VAR" not in kind})
    signature.bind(**{name: None for name, kind, need in parameters if "VAR" not in kind and need == "required"})
    assert {kind for _, kind, _ in parameters if "VAR" in kind} <= {
        it.kind.name for it in signature.parameters.values()
    }


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"jaxtrain.{command}").main(["--help"])
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))


def test_every_released_key_is_accepted():
    phases = [{"step": 2, "global_batch": 8, "weights": {"synthetic": 1}}]
    config = load_config("model.preset=mixtral-8x7b", {"model": {"rope_scaling": {"factor": 2}}})
    config = config.replace(data={"train": "synthetic", "phases": phases})
    settings = config.model_dump(mode="json")
    for key in RELEASED["keys"]:
        value = settings
        for name in key.split("."):
            value = value[0] if isinstance(value, list) else value
            assert name in value, key
            value = value[name]
    assert load_config(settings).model_dump(mode="json") == settings
