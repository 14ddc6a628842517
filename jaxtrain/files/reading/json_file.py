"""Reads a JSON file that holds one object, with errors that name the file and the line."""

import json
from pathlib import Path
from typing import Any

from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import read_text

# The index of a model with thousands of experts runs to some tens of megabytes.
MAX_BYTES = 64 << 20


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path, "a JSON file", MAX_BYTES)
    try:
        found = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except ValueError:
        raise InputError(f"{path}: holds a number with thousands of digits. Put it in quotes.") from None
    except RecursionError:
        raise InputError(f"{path}: not valid JSON (nested too deeply).") from None
    if not isinstance(found, dict):
        raise InputError(f"{path}: expected a JSON object, but found a {type(found).__name__}.")
    return found
