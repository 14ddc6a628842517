"""Writes docs/configuration.md from the config classes: `make docs`."""

import json
import typing

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from jaxtrain.config.load import SECTIONS, load_config
from jaxtrain.families.registry import all_families, blueprint_of
from jaxtrain.objectives.registry import all_objectives, is_built_in
from jaxtrain.settings.messages import fields_of, largest_of
from jaxtrain.settings.model import ModelConfig
from jaxtrain.settings.run import Config
from jaxtrain.settings.section import LARGEST_INTEGER
from jaxtrain.text import amount

INTRODUCTION = """\
# Configuration

<!-- Generated from jaxtrain/settings and jaxtrain/families by `make docs`. -->

A run is `[CONFIG.yaml] [--mesh dp=8,tp=8] [--platform cpu] [section.key=value ...]`. Later parts override earlier
ones, and all of them override the preset. A later `model.preset` or `model.init_from` replaces the model of an
earlier file, and a later `train.steps`, `train.tokens` or `train.epochs` replaces its length. `null` restores a
default of "–". A file has the same keys, nested:

```yaml
mesh: dp=8,tp=8
model:
  preset: llama3-8b
optimizer:
  lr: 1e-4
```

The mesh's axes are `dp`, `tp`, `cp`, `pp` and `ep`. A missing one is 1, and one may be -1, for the remaining
devices. `auto` asks the [planner](planner.md). The default is `dp=-1`. A file may be UTF-8, or UTF-16 with its
byte-order mark.

## Limits

A whole number is below 2⁶³, unless its key says less. These are refused at once too:

| what | limit |
|---|---|
| A YAML file: a config, a sweep or a cluster profile | 1 MiB, 100,000 values and 32 levels |
| The mesh | 1,048,576 devices, and `pp=1024` |
| A step's tokens: its batch × `data.seq_len` | 2,147,483,647 |
| A step's micro-batches × `pp` × `parallel.chunks` | 1,048,576 |

## Presets

Each preset also sets the defaults of the last four columns, which are starting points and not the publishers' recipes.
The sizes of `deepseek-v3` were checked against DeepSeek's own file,
and those of the `gpt-oss` presets, `gemma3-27b` and `qwen3-235b-a22b` against copies of their publishers' settings. All
five have exactly the parameters that are reported for the published weights, less Gemma's vision tower and DeepSeek's
multi-token prediction layer, which `model.mtp_layers=1` adds.

| `model.preset` | parameters | `data.seq_len` | `train.global_batch` | `train.precision` | `optimizer.lr` |
|---|---|---|---|---|---|"""


def reference() -> str:
    lines = [INTRODUCTION]
    built_in = [family for family in all_families().values() if family.is_built_in]
    for name in (name for family in built_in for name in family.presets):
        run = load_config(f"model.preset={name}")
        cells = (run.data.seq_len, run.train.global_batch, run.train.precision, run.optimizer.lr)
        lines.append(
            f"| `{name}` | {amount(blueprint_of(run.model).parameter_count)} | {' | '.join(map(str, cells))} |"
        )
    for name in SECTIONS:
        section = typing.cast(type[BaseModel], Config.model_fields[name].annotation)
        lines += _table(f"## {name}", section, dict(fields_of(section)))
        shared = dict(fields_of(ModelConfig))
        for family in built_in if section is ModelConfig else ():
            if own := {key: field for key, field in fields_of(family.settings) if key not in shared}:
                lines += _table(f"### With `model.family={family.name}`", family.settings, own)
    for name, kind in all_objectives().items():
        if kind.settings and is_built_in(kind):
            lines += _table(f"## {name}", kind.settings, dict(fields_of(kind.settings)))
    return "\n".join(lines) + "\n"


def _table(heading: str, section: type[BaseModel], fields: dict[str, FieldInfo]) -> list[str]:
    rows = [f"| `{key}` | {_default(key, field)} | {_meaning(field)} |" for key, field in fields.items()]
    return ["", heading, "", str(section.__doc__), "", "| key | default | meaning |", "|---|---|---|", *rows]


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required" if "." in key else "the preset's"
    if field.default in (None, ()):
        return "–"
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _meaning(field: FieldInfo) -> str:
    text = " ".join(str(field.description).split()).replace("|", "\\|")
    if typing.get_origin(field.annotation) is typing.Literal:
        text += f" One of {', '.join(f'`{choice}`' for choice in typing.get_args(field.annotation))}."
    if (largest := largest_of(field)) and largest < LARGEST_INTEGER:
        text += f" At most {largest:,}."
    return text


if __name__ == "__main__":
    print(reference(), end="")
