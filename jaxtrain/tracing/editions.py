"""Notices when the code that a function runs has changed, as when a notebook's cell defines a class again.

It follows the names that the function uses, through functions, classes, modules and containers, as far as they are not
an installed library's, and remembers what each led to. Looking at those again takes microseconds.
"""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtrain.tracing.sources import installed_package

# A larger container is data, and is known by its identity alone.
MOST_ENTRIES = 1 << 12
_PLAIN = (str, bytes, int, float, type(None))

Read = Callable[[], Sequence[Any]]


class _Watch:
    def __init__(self, function: Any) -> None:
        self.function, self._seen, self._was_edited = function, _survey(function), False

    def was_edited(self) -> bool:
        self._was_edited = self._was_edited or self._differs()
        return self._was_edited

    def accept_changes(self) -> None:
        if self._differs():
            self._seen = _survey(self.function)

    def _differs(self) -> bool:
        for read, before in self._seen:
            now = read()
            if len(now) != len(before) or not (all(map(operator.is_, now, before)) or all(map(_is_same, now, before))):
                return True
        return False


_watches: dict[str, _Watch] = {}
"""The one that was asked about last comes last."""
_running: list[None] = []


def was_edited(name: str, function: Any) -> bool:
    """Whether the code behind `function` has changed since the last call for that name."""
    watch = _watches.pop(name, None)
    is_stale = bool(watch and not _running and watch.was_edited())
    if is_stale:
        import jax

        jax.clear_caches()  # JAX knows the body of a scan or of a `jit` by its identity too, whatever its globals hold.
    _watches[name] = watch if watch and not is_stale and watch.function is function else _Watch(function)
    return is_stale


@contextlib.contextmanager
def running_own_code() -> Iterator[None]:
    """What the code that was last asked about does to its own globals, such as filling a table, is no edit."""
    watch = next(reversed(_watches.values()), None)
    is_current = watch and not _running and not watch.was_edited()
    _running.append(None)
    try:
        yield
    finally:
        _running.pop()
        if watch and is_current:
            watch.accept_changes()


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, _PLAIN) and one == other)


def _survey(root: Any) -> list[tuple[Read, Sequence[Any]]]:
    seen, visited, waiting = [], {id(root)}, [root]
    while waiting:
        for read in _readers(waiting.pop()):
            seen.append((read, found := read()))
            new = {id(value): value for value in found if id(value) not in visited and not isinstance(value, _PLAIN)}
            visited.update(new)
            waiting.extend(new.values())
    return seen


def _readers(value: Any) -> Iterator[Read]:
    """Each gives some of the objects that `value` leads to."""
    if isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif isinstance(value, type):
        if _is_watched(sys.modules.get(value.__module__)):
            yield lambda: (*value.__bases__, *vars(value).values())
    elif isinstance(value, np.ndarray):
        if value.size <= MOST_ENTRIES**2:
            yield lambda: (value.tobytes(),)
    elif isinstance(value, dict | list | tuple | set | frozenset):
        if len(value) <= MOST_ENTRIES:
            yield lambda: (*value, *value.values()) if isinstance(value, dict) else tuple(value)
    elif not isinstance(value, types.ModuleType):
        yield from _of_object(value)


def _of_function(function: types.FunctionType) -> Iterator[Read]:
    cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
    if installed_package(function.__code__.co_filename):
        if hasattr(function, "__wrapped__"):  # A library's decorator.
            yield lambda: (function.__wrapped__,)  # type: ignore[attr-defined]
        return
    yield lambda: (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield lambda: [cell.cell_contents for cell in cells if _is_filled(cell)]
    names, spaces = sorted(_names_in(function.__code__)), [function.__globals__]
    # `module.name` and `from module import name` reach further than the function's own globals.
    modules = [*filter(None, map(sys.modules.get, names)), *(cell.cell_contents for cell in cells)]
    for space in spaces:
        yield functools.partial(_looked_up, space, names)
        for module in (*modules, *map(space.get, names)):
            if isinstance(module, types.ModuleType) and _is_watched(module):
                spaces += [vars(module)] * all(vars(module) is not known for known in spaces)


def _of_object(value: Any) -> Iterator[Read]:
    """What a wrapper wraps, and the attributes of settings and of the user's own objects."""
    wrappers = {
        functools.partial: ("func", "args", "keywords"),
        property: ("fget",),
        (types.MethodType, staticmethod, classmethod): ("__func__",),
        types.MethodType: ("__self__",),
    }
    for kinds, names in wrappers.items():
        if isinstance(value, kinds):  # type: ignore[arg-type]
            yield lambda names=names: [getattr(value, name) for name in names]  # type: ignore[misc]
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return
    is_namespace = type(value).__module__ in ("types", "argparse")
    if is_namespace or callable(value) or _is_watched(sys.modules.get(type(value).__module__)):
        yield lambda: (type(value), *attributes.values())


def _looked_up(space: dict[str, Any], names: list[str]) -> list[Any]:
    return list(map(space.get, names))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _is_watched(module: Any) -> bool:
    """A notebook's module has no file, and code that was run by `exec` may have no module."""
    if getattr(module, "__name__", "").partition(".")[0] in sys.stdlib_module_names - {"__main__", "builtins"}:
        return False
    return module is sys.modules["__main__"] or not installed_package(getattr(module, "__file__", None) or "")
