"""Our adapters to and from PEFT's.

We have one for each matrix, and PEFT one for each module of transformers, which may fuse several matrices. Those then
go out side by side in its rank, with a block-diagonal B. Coming in, each takes a copy of A and its own outputs of B.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.architectures import find_model_type, model_type_of, read_config
from jaxtrain.huggingface.configs.model_types import ModelType
from jaxtrain.huggingface.configs.spelling import Spelling
from jaxtrain.huggingface.peft import adapter_config, saved_lora
from jaxtrain.huggingface.peft.tables import ROWS_TENSOR, TOKEN_INDICES
from jaxtrain.huggingface.weights.merging import SavedTables
from jaxtrain.huggingface.weights.origin import is_on_origin
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.huggingface.weights.tensor_names import PREFIX, Piece, TensorNames
from jaxtrain.model.adapted import A, B
from jaxtrain.model.token_rows import ROWS
from jaxtrain.settings.number_ranges import joined, ranges_of, spelled

_ROWS_AT_ONCE = 4096
# PEFT saves a resized table in the type that the model was loaded in.
_BF16_ROUNDING = 2**-8


class _Module(NamedTuple):
    shape: tuple[int, int, int]
    """Experts, inputs and outputs."""
    pieces: list[Piece]
    """Those that have an adapter."""
    is_linear: bool
    """Or else a tensor that holds all experts."""


def _modules(config: Config, model_type: ModelType, spelling: Spelling, without: str = "") -> dict[str, _Module]:
    """Those that hold an adapted weight."""
    names, modules = TensorNames(blueprint_of(config.model.without_predictors), model_type, spelling, without), {}
    weights = blueprint_of(config.model, config.tuning).weights
    if reshaped := [name for name in names.bundles if name + A in weights]:
        raise _no_such_adapter(reshaped[0], "in another shape")
    for tensor, pieces in names.by_tensor.items():
        if adapted := [piece for piece in pieces if piece.weight + A in weights]:
            last = pieces[-1]
            if not last.transposed and (last.expert is None or last.first_row or last.axis):
                raise _no_such_adapter(last.weight, "inputs first")
            modules[tensor.removesuffix(".weight")] = _Module(names.matrices_shape(last), adapted, last.expert is None)
    return modules


def _no_such_adapter(weight: str, how: str) -> InputError:
    return InputError(
        f"PEFT has no adapter like that of {weight}, which transformers stores {how}. "
        "`jaxtrain convert` without --adapter merges it into the model."
    )


def read_adapters(config: Config, stored: StoredModel | None = None) -> dict[str, np.ndarray]:
    """Those of `lora.init_from`, in their one-device form."""
    lora, saved = config.lora, saved_lora.SavedLora(str(config.lora.init_from))
    rank, alpha = saved.settings["rank"], saved.settings["alpha"]
    if rank != lora.rank or not math.isclose(alpha / rank, lora.scale):
        raise InputError(f"lora.init_from={saved.path} has lora.rank={rank} and lora.alpha={alpha:g}. Leave both out.")
    trained = blueprint_of(config.model.without_predictors, config.tuning).trained
    adapters = {name: np.zeros(weight.shape, np.float32) for name, weight in trained.items()}
    adapters |= _saved_rows(config, saved, stored or StoredModel(config.model, lora.init_from))
    for name, module in _saved_modules(config, saved).items():
        saved.check_shape(name, module.shape)
        (a, b), scale = saved.read(name), saved.adapters[name].scale / lora.scale
        for piece in module.pieces:
            expert, own_b = piece.expert or 0, adapters[piece.weight + B][piece.index]
            outputs = b[expert, :, piece.first_row : piece.first_row + own_b.shape[1]]
            # Where the rank is less than ours, the rest stays zero in A and B, and so never gets a gradient.
            kept = np.sort(np.argsort(~outputs.any(1), kind="stable")[:rank])
            adapters[piece.weight + A][piece.index][:, : len(kept)] = a[expert][:, kept]
            own_b[: len(kept)] = scale * outputs[kept]
            outputs[kept] = 0
        if b.any():
            raise InputError(f"lora.init_from={saved.path} adapts more of {name} than this run does. {_advice(config)}")
    return adapters


def _saved_rows(config: Config, saved: saved_lora.SavedLora, stored: StoredModel) -> dict[str, np.ndarray]:
    """The trained rows as the adapter has them. It must leave all others as they are."""
    blueprint, vocab = blueprint_of(config.model, config.tuning), config.model.vocab
    if saved.vocab > vocab:
        raise InputError(f"lora.init_from={saved.path} adds tokens. model.vocab={saved.vocab} would work.")
    tables = SavedTables(saved, blueprint)
    found: dict[str, np.ndarray] = {}
    for name in dict.fromkeys([blueprint.embedding, blueprint.head]) if saved.vocab or config.lora.tokens else ():
        ids, rows, lost = blueprint.trained_tokens if name + ROWS in blueprint.weights else [], [], []
        for start in range(0, vocab, _ROWS_AT_ONCE):
            span = range(start, min(start + _ROWS_AT_ONCE, vocab))
            before = stored.read(name, (slice(span.start, span.stop), slice(None)))
            tables.put_into(name, after := before.copy(), span)
            trains, is_same = np.isin(span, ids), np.isclose(after, before, _BF16_ROUNDING, 1e-7).all(1)
            rows.append(after[trains])
            lost += np.array(span)[~trains & ~is_same].tolist()
        if lost:
            works = spelled(joined([*config.tuning.tokens, *ranges_of(lost)]))
            raise InputError(
                f"lora.init_from={saved.path} changes {len(lost):,} rows of {name} that this run does not train. "
                f"lora.tokens={works if len(works) < 200 else f'0-{vocab - 1}'} would work, if no table is frozen."
            )
        found |= {name + ROWS: np.concatenate(rows)} if ids else {}
    return found


def _saved_modules(config: Config, saved: saved_lora.SavedLora) -> dict[str, _Module]:
    """In the spelling of the saved adapters, which need not be that of the model's files."""
    model_type = find_model_type(read_config(str(config.model.init_from)))[1]
    candidates = (_modules(config, model_type, spelling, PREFIX) for spelling in model_type.spellings)
    modules = min(candidates, key=lambda modules: len(modules.keys() ^ saved.adapters.keys()))
    if extra := saved.adapters.keys() - modules.keys():
        raise InputError(f"lora.init_from={saved.path} adapts {min(extra)}, and this run does not. {_advice(config)}")
    if missing := modules.keys() - saved.adapters.keys():
        raise InputError(f"lora.init_from={saved.path} has no adapter for {min(missing)}. {_advice(config)}")
    return modules


def _advice(config: Config) -> str:
    return (
        f"If it is for {config.model.init_from}, leave out lora.targets and train.freeze. Adapters of routers, or of "
        f"only some layers, cannot go on training. {saved_lora.MERGE_ADVICE}"
    )


def write_adapters(
    config: Config, origin: Mapping[str, Any], read: Callable[[str], np.ndarray], out: Path, dtype: Any
) -> None:
    """For the model as transformers holds it in memory. `origin` is what the run remembers of `model.init_from`."""
    model_type = model_type_of(config.model, origin.get("config"))

    def in_memory(name: str) -> str:
        return model_type.in_multimodal(name) if origin.get("multimodal") else name

    modules = {in_memory(name): it for name, it in _modules(config, model_type, model_type.spellings[-1]).items()}
    if refused := next((name for name in modules if name.rpartition(".")[2] in model_type.peft_refuses), None):
        raise InputError(f"PEFT loads no adapter for {refused}. `jaxtrain convert` without --adapter merges it in.")
    blueprint = blueprint_of(config.model.without_predictors, config.tuning)
    adapters = {name: read(name) for name in blueprint.trained}
    rank, alpha = config.lora.rank, config.lora.alpha or config.lora.rank
    tensors, fused = {}, {}
    for name, module in modules.items():
        a, b = _side_by_side(module, adapters, rank)
        tensors[saved_lora.tensor_name(name, "A", modules)] = a.reshape(-1, a.shape[2]).astype(dtype)
        tensors[saved_lora.tensor_name(name, "B", modules)] = b.reshape(len(b), -1).astype(dtype)
        if a.shape[1] > rank:
            fused[name] = a.shape[1] // rank
    # Unlike A and B, a row is mostly its old value, so rounding could take its whole update.
    names = TensorNames(blueprint_of(config.model), model_type, model_type.spellings[-1])
    embed, head = (it.removesuffix(".weight") for it in names.tables)
    tables = {in_memory(embed): blueprint.embedding + ROWS}
    tables |= {} if blueprint.head == blueprint.embedding else {in_memory(head): blueprint.head + ROWS}
    tables = {module: name for module, name in tables.items() if name in adapters}
    tensors |= {f"{saved_lora.PREFIX}{it}.{ROWS_TENSOR}": adapters[name] for it, name in tables.items()}
    base = origin.get("base", config.model.init_from) if is_on_origin(config, origin) else None
    mark = {saved_lora.BASE_MARK: f"{base} {origin['fingerprint']}"} if base else {}
    safetensors.numpy.save_file(tensors, out / adapter_config.WEIGHTS_FILE, metadata={"format": "pt"} | mark)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        adapter_config.BASE: base,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": [name for name, module in modules.items() if module.is_linear],
        "rank_pattern": {name: count * rank for name, count in fused.items()},
        "alpha_pattern": {name: count * alpha for name, count in fused.items()},
    }
    if of_experts := [name for name, module in modules.items() if not module.is_linear]:
        settings["target_parameters"] = of_experts
    if tables:
        settings[TOKEN_INDICES] = dict.fromkeys(tables, blueprint.trained_tokens)
    (out / adapter_config.CONFIG_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def _side_by_side(module: _Module, adapters: Mapping[str, np.ndarray], rank: int) -> tuple[np.ndarray, np.ndarray]:
    """[experts, rank, input] and [output, rank, experts], with our rank once for each of the module's weights."""
    (experts, inputs, outputs), weights = module.shape, list(dict.fromkeys(piece.weight for piece in module.pieces))
    a = np.zeros((experts, len(weights), rank, inputs), np.float32)
    b = np.zeros((outputs, len(weights), rank, experts), np.float32)
    for piece in module.pieces:
        expert, place, own_b = piece.expert or 0, weights.index(piece.weight), adapters[piece.weight + B][piece.index]
        a[expert, place] = adapters[piece.weight + A][piece.index].T
        b[piece.first_row : piece.first_row + own_b.shape[1], place, :, expert] = own_b.T
    return a.reshape(experts, -1, inputs), b.reshape(outputs, -1, experts)
