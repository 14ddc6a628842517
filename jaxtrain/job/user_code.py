"""Imports the code that the user names with `--import`. No config, checkpoint or model folder ever leads here."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.errors import InputError
from jaxtrain.files.paths import real_path
from jaxtrain.job import xla


def import_all(sources: Sequence[str]) -> None:
    """Each is a module's name or a file's path. One that is imported already does not run again."""
    for source in sources:
        had_started = xla.has_started()
        if _is_path(source):
            _import_file(source)
        else:
            _import_module(source)
        if xla.has_started() and not had_started:
            raise InputError(
                f"--import {source} starts JAX before jaxtrain has chosen its devices. Make arrays inside functions "
                "or with NumPy, and put a script's work under `if __name__ == '__main__':`."
            )


def flags(sources: Sequence[str]) -> list[str]:
    """The arguments that make another command import the same."""
    return [part for source in sources for part in ("--import", source)]


def absolute(sources: Sequence[str]) -> list[str]:
    """For a process that may start in another folder."""
    return [str(real_path(source)) if _is_path(source) else source for source in sources]


def _is_path(source: str) -> bool:
    return source.endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def _search_also(folder: Path) -> None:
    """Last, so that a file of the user's never hides an installed package."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _import_module(name: str) -> None:
    _search_also(Path.cwd())  # `python -m` looks there, and the `jaxtrain` script would not.
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(
                f"--import {name}: there is no such module, installed or in the working folder. "
                "Install it, or give its file's path, as in --import models/mine.py."
            ) from None
        raise _failure(name, error) from None
    if hasattr(module, "__path__") and not getattr(module, "__file__", None):
        raise InputError(f"--import {name} is a folder with no __init__.py, so nothing would run. Name a file in it.")


def _import_file(source: str) -> None:
    path = real_path(source)
    file = path / "__init__.py" if path.is_dir() else path
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"--import {source}: {file} is not a Python file. Give a .py file, or a module's name.")
    _search_also(path.parent)  # As a script can, it may import the files beside it.
    name = _module_name(path.stem, file)
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise _failure(source, error) from None


def _module_name(stem: str, file: Path) -> str:
    """The file's own name, so that a later `import` finds it done, unless that name means another module."""
    if stem.isidentifier() and stem != "__main__":
        spec = importlib.util.find_spec(stem)
        if spec and spec.origin and real_path(spec.origin) == file:
            return stem
    return f"imported_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"


def _failure(source: str, error: BaseException) -> InputError:
    """Shows the lines of the imported code that led to the error, without those of libraries that it called."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename not in (__file__, importlib.__file__) and not frame.filename.startswith("<frozen ")
    ]
    home = Path(frames[0].filename).parent if frames else None
    own = [frame for frame in frames if Path(frame.filename).parent == home]
    cause = [f"{error}\n"] if isinstance(error, InputError) else traceback.format_exception_only(error)
    return InputError(f"--import {source} failed:\n{''.join([*traceback.format_list(own), *cause]).rstrip()}")
