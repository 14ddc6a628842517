"""Notices when the code that a function runs has changed, as when a notebook's cell defines a class again.

It follows the names that the function uses, through functions, classes, modules and containers, as far as they are not
an installed library's, and remembers what each led to. Looking at those again takes microseconds.
"""

import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtrain.tracing.sources import installed_package, is_built_in_model, is_own

# A larger container is data, and is known by its identity alone.
MOST_ENTRIES = 1 << 16
_PARTS_OF_A_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_PLAIN = (str, bytes, int, float, type(None))

Read = Callable[[], Sequence[Any]]
# By the `id` of a namespace: that namespace, and the names that are looked up in it.
Lookups = dict[int, tuple[dict[str, Any], set[str]]]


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
"""In the order of their last use."""
_running: list[None] = []


def was_edited(name: str, function: Any) -> bool:
    """Whether the code behind `function` has changed since the last call for that name."""
    watch = _watches.pop(name, None)
    is_stale = bool(watch and not _running and watch.was_edited())
    if is_stale:
        import jax

        jax.clear_caches()  # JAX caches a function's trace by its identity, even if its globals have changed.
    _watches[name] = watch if watch and not is_stale and watch.function is function else _Watch(function)
    return is_stale


@contextlib.contextmanager
def running_own_code() -> Iterator[None]:
    """Inside this, changes that the watched code makes to its own globals, such as filling a cache, are not edits."""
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
    """Readers for all that `root` refers to, with their values now. Each look-up of a family calls them all."""
    readers: list[Read] = []
    functions: list[types.FunctionType] = []
    lookups: Lookups = {}
    visited, waiting = {id(root): root}, [root]
    while waiting:
        value, found = waiting.pop(), []
        if isinstance(value, types.FunctionType) and _is_watched(value.__code__.co_filename):
            functions.append(value)
            found = [*_PARTS_OF_A_FUNCTION(value), *_look_up_names(value, lookups)]
        for read in _readers(value):
            readers.append(read)
            found += read()
        new = {id(each): each for each in found if id(each) not in visited and not isinstance(each, _PLAIN)}
        visited |= new
        waiting += new.values()
    readers.append(lambda: list(itertools.chain.from_iterable(map(_PARTS_OF_A_FUNCTION, functions))))
    readers += [functools.partial(_looked_up, space, list(names)) for space, names in lookups.values()]
    return [(read, read()) for read in readers]


def _readers(value: Any) -> Iterator[Read]:
    """Functions that each return some of the objects that `value` refers to."""
    if isinstance(value, types.FunctionType):
        if value.__closure__ and _is_watched(value.__code__.co_filename):
            yield functools.partial(_enclosed, value)
        if hasattr(value, "__wrapped__"):  # By a library's decorator, perhaps.
            yield lambda: (value.__wrapped__,)
    elif isinstance(value, type):
        if _is_of_watched_module(value):
            yield lambda: (*value.__bases__, *vars(value).values())
    elif isinstance(value, np.ndarray):
        if value.size <= MOST_ENTRIES:
            yield lambda: (value.tobytes(),)
    elif isinstance(value, dict | list | tuple | set):
        if len(value) <= MOST_ENTRIES:
            yield lambda: (*value, *value.values()) if isinstance(value, dict) else tuple(value)
    elif not isinstance(value, types.ModuleType):
        yield from _of_object(value)


def _look_up_names(function: types.FunctionType, lookups: Lookups) -> Iterator[Any]:
    """The values of the names that a function uses: in its globals, and in the modules that it names or imports."""
    names, spaces = _names_in(function.__code__), [function.__globals__]
    others = [*map(sys.modules.get, names), *_enclosed(function)]
    for space in spaces:
        lookups.setdefault(id(space), (space, set()))[1].update(names)
        yield from (found := _looked_up(space, names))
        for module in (*others, *found):
            if isinstance(module, types.ModuleType) and _is_watched(getattr(module, "__file__", None) or "<frozen >"):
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
    if is_namespace or callable(value) or _is_of_watched_module(type(value)):
        yield lambda: (type(value), *attributes.values())


def _looked_up(space: dict[str, Any], names: Iterable[str]) -> list[Any]:
    return list(map(space.get, names))


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _enclosed(function: types.FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            contents.append(cell.cell_contents)
    return contents


@functools.cache
def _is_watched(file: str) -> bool:
    return is_built_in_model(file) or (is_own(file) and not installed_package(file))


def _is_of_watched_module(kind: type) -> bool:
    """A notebook's module has no file, and code that was run by `exec` may have no module."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    has_methods = any(isinstance(member, types.FunctionType) for member in vars(kind).values())
    return _is_watched(file) if file else has_methods or kind.__module__ not in sys.builtin_module_names
