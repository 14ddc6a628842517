"""Refuses rows of several documents for a model whose own code lets one document reach another."""

from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.objectives.registry import rows_hold_many_documents, takes_pairs
from jaxtrain.parallel.one_rule import mixing, probes
from jaxtrain.parallel.one_rule.model_parts import parts_of
from jaxtrain.settings.run import Config


def check_documents_stay_apart(config: Config) -> None:
    """For a model that mixes tokens only with `ops.attend`, this runs nothing and needs no device."""
    if not rows_hold_many_documents(config):
        return
    for part in parts_of(blueprint_of(config.model, config.tuning), config.data.seq_len):
        if mixing.works_along_rows(part) and not probes.keeps_documents_apart(part):
            cause = f"In `{part.name}`, the step of `ops.recur` must start afresh wherever `starts` is True."
            if fault := mixing.across_tokens(part):
                cause = f"{fault.explained()} Or start afresh wherever `ops.positions` is 0."
            setting, way_out = (
                "data.packing=true",
                (
                    "With the model as it is, data.packing=false would work; for texts that are longer than a row, "
                    "add data.long_documents=split."
                ),
            )
            if takes_pairs(config):
                setting, way_out = f"train.objective={config.train.objective}", "A pair's two sides always share a row."
            raise InputError(
                f"{setting} puts several documents in a row, and this model would not keep them apart.\n"
                f"{cause}\n{way_out}"
            )
