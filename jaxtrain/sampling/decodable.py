"""Whether a model can run on one new token at a time."""

from jaxtrain.errors import InputError
from jaxtrain.model.blueprint import Blueprint
from jaxtrain.parallel.one_rule import mixing, probes
from jaxtrain.parallel.one_rule.model_parts import parts_of, recurs


def check_can_decode(blueprint: Blueprint, length: int) -> None:
    """A new token knows the earlier ones only through the cache of `attend` and `recur`."""
    for part in parts_of(blueprint, length):
        if fault := mixing.in_decoding(part):
            cause = fault.explained()
        elif recurs(part) and not probes.recurs_alike_by_token(part):
            cause = (
                f"In `{part.name}`, the step of `ops.recur` then differs from its result on a whole row. It must "
                "look only at earlier tokens, and carry all that it needs of them in its state."
            )
        else:
            continue
        raise InputError(
            f"this model cannot generate, since that runs it on one new token at a time.\n{cause}\n"
            "With the model as it is, `jaxtrain evaluate` would work, since it runs whole rows."
        )
