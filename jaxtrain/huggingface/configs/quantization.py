"""The quantised forms that a `config.json` may announce."""

from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.settings.section import Settings

QUANTIZATION = "quantization_config"


def read_quantization(found: Settings) -> tuple[int, int] | None:
    """The rows and columns that share a scale in FP8. MXFP4 has no settings, and any other form is refused."""
    if (given := found.get(QUANTIZATION)) is None:
        return None
    match given:
        case {"quant_method": "mxfp4"}:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    raise InputError(
        f"{QUANTIZATION}={shown(given)} is not implemented. Only mxfp4 is, and fp8 with a weight_block_size. "
        "Use the model's unquantised release."
    )
