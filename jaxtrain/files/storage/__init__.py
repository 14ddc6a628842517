"""Where checkpoints are kept: a folder or an object store, behind the one interface `Place`. No JAX here."""

from pathlib import Path

from jaxtrain.files.paths import is_url, real_path
from jaxtrain.files.place import Place
from jaxtrain.files.storage.bucket import Bucket
from jaxtrain.files.storage.folder import Folder


def place_of(location: str | Path | Place) -> Place:
    """The one spelling of a path or a URL. Nothing is read or written."""
    if isinstance(location, str) and is_url(location):
        return Bucket.parse(location)
    return Folder(real_path(location)) if isinstance(location, str | Path) else location
