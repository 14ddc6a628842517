"""Writes a checkpoint as a model for transformers, holding one safetensors file in memory at a time."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from jaxtrain.checkpoints.averages import ChosenWeights
from jaxtrain.checkpoints.export_folder import filling
from jaxtrain.checkpoints.folders import Checkpoint
from jaxtrain.checkpoints.trained_tokenizer import as_trained, named_stop_ids, stop_ids
from jaxtrain.config import ModelConfig
from jaxtrain.data import Tokenizer
from jaxtrain.errors import InputError
from jaxtrain.huggingface import architectures
from jaxtrain.huggingface.configs.generation import GENERATION_FILE, generation_settings
from jaxtrain.huggingface.hub import model_files
from jaxtrain.huggingface.hub.model_files import INDEX_FILE, SINGLE_FILE
from jaxtrain.huggingface.peft import adapter_config
from jaxtrain.huggingface.weights.adapters import write_adapters
from jaxtrain.huggingface.weights.origin import is_on_origin
from jaxtrain.huggingface.weights.tensor_names import TensorNames
from jaxtrain.settings.data import BYTES, SYNTHETIC
from jaxtrain.text import Notify

DTYPES: dict[str, Any] = {"fp32": np.float32, "bf16": ml_dtypes.bfloat16, "fp16": np.float16}

Tensors = dict[str, np.ndarray]


def export(
    weights: ChosenWeights, tokenizer: Tokenizer, out: Path, dtype: str, shard_bytes: int, notify: Notify
) -> None:
    """Fills `out`, which must be empty or absent. A failure leaves nothing that could pass for a model."""
    checkpoint = weights.checkpoint
    origin = checkpoint.manifest["origin"] or {}
    model = _at_every_length(checkpoint.config.model)
    config = architectures.config_json(model, checkpoint.config.data.seq_len, origin.get("config"))
    model_type = architectures.model_type_of(checkpoint.config.model, origin.get("config"))
    names = TensorNames.published(architectures.as_exported(checkpoint.config.model, model_type), model_type)
    config["dtype"] = config["torch_dtype"] = np.dtype(DTYPES[dtype]).name
    generation, tokenizer = origin.get("generation_config"), as_trained(checkpoint, tokenizer)
    if not origin:
        # Left out, these would default to Llama 2's.
        fits = tokenizer.eos_id is not None and tokenizer.eos_id < checkpoint.config.model.vocab
        config["bos_token_id"] = next(iter(tokenizer.start_ids), None)
        config["eos_token_id"] = tokenizer.eos_id if fits else None
    if changed := _with_new_stops(checkpoint, tokenizer, origin or {"config": config}):
        generation, config["eos_token_id"] = changed, changed["eos_token_id"]
    tensors = _tensors(weights, names, dtype)
    if origin.get("has_copies", True):
        copies = ((name, weights.merged(it)(()).astype(DTYPES[dtype])) for name, it in names.copies.items())
        tensors = itertools.chain(tensors, copies)
    if model_type.imposed_tokenizer and not _is_placeholder(checkpoint, tokenizer):
        imposed, as_another_type = model_type.imposed_tokenizer
        if not tokenizer.suits_class(imposed):
            config, biases = as_another_type(config)
            tensors = itertools.chain(tensors, ((name, np.zeros(n, DTYPES[dtype])) for name, n in biases.items()))
            notify(
                f"transformers gives every {model_type.name} model the class {imposed}, which would change this "
                f"tokenizer's ids. So the export is of the type {config['model_type']}, with the same logits."
            )
    for note in architectures.notes_on_export(model, model_type):
        notify(note)
    with filling(out, "config.json") as staging, np.errstate(over="ignore"):
        _write_weights(tensors, staging, shard_bytes)
        tokenizer.export(staging, _source_at_hand(checkpoint))
        if generation:
            _write_json(staging / GENERATION_FILE, generation)
        _write_json(staging / "config.json", config)


def export_adapters(weights: ChosenWeights, tokenizer: Tokenizer, out: Path, dtype: str, notify: Notify) -> None:
    """The same for PEFT."""
    checkpoint = weights.checkpoint
    config, origin = checkpoint.config, checkpoint.manifest["origin"] or {}
    if not config.lora.rank:
        raise InputError(f"{checkpoint.folder} was trained without lora.rank, so it has no adapters. Drop --adapter.")
    tokenizer = as_trained(checkpoint, tokenizer)
    generation = _with_new_stops(checkpoint, tokenizer, origin) if origin else None
    with filling(out, adapter_config.CONFIG_FILE) as staging:
        write_adapters(config, origin, weights.unmerged, staging, DTYPES[dtype])
        tokenizer.export(staging)
        if generation:
            _write_json(staging / GENERATION_FILE, generation)
    if config.model.predictors:
        notify(
            "PEFT has no multi-token prediction, so its adapters are left out. Without --adapter, they are merged in."
        )
    if not is_on_origin(config, origin):
        notify("The adapters belong on the weights that this run started from, so they name no published model.")
    if _at_every_length(config.model) != config.model:
        notify(
            "The adapters learnt LongRoPE's long factors at every length. Load the base with short_factor=long_factor."
        )
    if generation:
        notify(
            f"The replies end on eos_token_id={generation['eos_token_id']}, as the folder's {GENERATION_FILE} says. "
            f"PEFT reads the base model's, so give its `generate` GenerationConfig.from_pretrained({str(out)!r})."
        )


def _is_placeholder(checkpoint: Checkpoint, tokenizer: Tokenizer) -> bool:
    """Whether it is `bytes` only because the run, on ready-made or random ids, had no tokenizer."""
    config = checkpoint.config
    is_synthetic = all(source.path == SYNTHETIC for source in config.data.train_sources)
    is_unnamed = bool(checkpoint.manifest["origin"]) and not config.data.tokenizer
    return tokenizer.name == BYTES and (
        is_synthetic or is_unnamed or checkpoint.manifest["tokenizer"].get("fits") is False
    )


def _at_every_length(model: ModelConfig) -> ModelConfig:
    """A run with LongRoPE's long factors trains short texts with them too, whereas transformers goes by the length."""
    if not (stretch := model.rope_scaling) or not stretch.long:
        return model
    return model.model_copy(update={"rope_scaling": stretch.model_copy(update={"short_factor": stretch.long_factor})})


def _source_at_hand(checkpoint: Checkpoint) -> str | None:
    """Before format 3, a checkpoint held only `tokenizer.json` of the vocabulary's forms."""
    source = checkpoint.config.model.init_from
    return source if checkpoint.manifest["format"] < 3 and model_files.is_at_hand(source) else None


def _with_new_stops(checkpoint: Checkpoint, tokenizer: Tokenizer, origin: dict[str, Any]) -> dict[str, Any] | None:
    """The generation settings, if those of `origin` would not stop where the trained texts and replies end."""
    stops = [token for token in stop_ids(tokenizer, origin) if token < checkpoint.config.model.vocab]
    return None if set(stops) <= set(named_stop_ids(origin)) else generation_settings(origin) | {"eos_token_id": stops}


def _write_json(path: Path, value: dict[str, Any]) -> None:
    value = {key: item for key, item in value.items() if key != "trust_remote_code"}  # A source may have had it.
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def _tensors(weights: ChosenWeights, names: TensorNames, dtype: str) -> Iterator[tuple[str, np.ndarray]]:
    # Each open array has a cache, so only the few that one tensor can hold stay open.
    reader = functools.lru_cache(4)(weights.merged)
    for name, tensor in names.write(lambda name, index: reader(name)(index), DTYPES[dtype]):
        if dtype == "fp16" and not np.isfinite(tensor).all():
            raise InputError(f"{name} has values beyond the range of fp16. --dtype bf16 would work.")
        yield name, tensor


def _write_weights(tensors: Iterable[tuple[str, np.ndarray]], folder: Path, shard_bytes: int) -> None:
    shards: list[list[str]] = []
    held: Tensors = {}
    held_bytes = total_bytes = 0

    def write_held() -> None:
        safetensors.numpy.save_file(held, folder / str(len(shards)), metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > shard_bytes:
            write_held()
            held_bytes = 0
        held[name] = tensor
        held_bytes, total_bytes = held_bytes + tensor.nbytes, total_bytes + tensor.nbytes
    write_held()
    if len(shards) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    places: dict[str, str] = {}
    for number, held_names in enumerate(shards):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors")
        places |= dict.fromkeys(held_names, file.name)
    _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": places})
