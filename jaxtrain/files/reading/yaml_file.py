"""Reads and writes YAML 1.2, with errors that name the file and the line."""

import bisect
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter

from jaxtrain.errors import InputError
from jaxtrain.files.reading.opening import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
# Web pages and word processors put these where a space was typed. To YAML they are letters.
_FALSE_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u3000]")


class _Composer(Composer):
    """Stops at the limit, since parsing is slow."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.nodes: list[Node] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.nodes.append(node := super().compose_node(parent, index))
        if len(self.nodes) > MAX_VALUES:
            raise MarkedYAMLError(problem=f"holds more than {MAX_VALUES:,} values")
        return node


class _Constructor(SafeConstructor):
    """A folder may be named 2025-01-31 or 007, so those stay text, and the key's type decides."""

    def integer(self, node: ScalarNode) -> int | str:
        return node.value if re.match(r"[-+]?0\d", node.value) else self.construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.integer)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", _Constructor.construct_yaml_str)


class _Representer(SafeRepresenter):
    def number(self, value: float) -> ScalarNode:
        """1.0e-08, since a script that reads the file with PyYAML would take 1e-08 for text."""
        node = self.represent_float(value)
        node.value = re.sub(r"^(-?\d+)e", r"\1.0e", node.value)
        return node

    def text(self, value: str) -> ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", value, '"' if _FALSE_SPACE.search(value) else None)


_Representer.add_representer(float, _Representer.number)
_Representer.add_representer(str, _Representer.text)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The mapping in a file."""
    document = parse_yaml(read_text(path, "a YAML file", MAX_BYTES), str(path))
    if not isinstance(document, dict | None):
        raise InputError(f"{path}: expected lines of `key: value`, but found a {type(document).__name__}.")
    return document or {}


def parse_yaml(text: str, source: str) -> Any:
    yaml = _yaml()
    try:
        _check_spaces(text, source)
        root = yaml.compose(text)
        if root is None:
            return None
        _check(root, source)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces." if "\\t" in str(error.problem) else ""
        raise InputError(f"{source}{line}: {error.problem}.{hint}") from None
    except ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}, line {number}: holds a control character. Save it as UTF-8 text.") from None
    except RecursionError:
        raise InputError(f"{source}: nested deeper than {MAX_DEPTH} levels.") from None
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AssertionError) as error:  # Such as `!!int x`.
        raise InputError(f"{source}: a value cannot be read ({str(error)[:100]}). Put it in quotes.") from None


def yaml_events(path: str | Path) -> Iterator[Any]:
    """The parser's events for a file that `read_yaml` accepts. They tell how each value was written, and where."""
    return _yaml().parse(read_text(path, "a YAML file", MAX_BYTES))


def dump_yaml(value: Any) -> str:
    """Plain values in block style, with keys in their own order."""
    yaml, out = _yaml(), io.StringIO()
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 20  # A folded line can lose or gain a space.
    yaml.dump(value, out)
    return out.getvalue()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # The optional C parser knows only YAML 1.1.
    yaml.Composer, yaml.Constructor, yaml.Representer = _Composer, _Constructor, _Representer
    return yaml


def _check_spaces(text: str, source: str) -> None:
    """Reads the text as it looks. A false space is then harmless only inside a value or a comment."""
    if not _FALSE_SPACE.search(text):
        return
    (yaml := _yaml()).compose(_FALSE_SPACE.sub(" ", text))
    scalars = (node for node in yaml.composer.nodes if isinstance(node, ScalarNode))
    spans = sorted((node.start_mark.index, node.end_mark.index) for node in scalars)
    starts, ends = [start for start, _ in spans], [0, *(end for _, end in spans)]
    for space in _FALSE_SPACE.finditer(text):
        at = space.start()
        last_end = ends[bisect.bisect_right(starts, at)]
        if at >= last_end and text.rfind("#", last_end, at) <= text.rfind("\n", last_end, at):
            line = text.count("\n", 0, at) + 1
            raise InputError(
                f"{source}, line {line}: holds U+{ord(space[0]):04X} ({unicodedata.name(space[0]).lower()}), which "
                "YAML does not take for a space. Type an ordinary one in its place."
            )


def _check(root: Node, source: str) -> None:
    """Aliases let a small file stand for a huge or endless value, so count what they expand to."""
    pending, values = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        values += 1
        if depth > MAX_DEPTH:
            raise InputError(f"{source}: nested deeper than {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise InputError(f"{source}: holds more than {MAX_VALUES:,} values.")
        if isinstance(node, MappingNode):
            _check_keys(node, source)
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, SequenceNode):
            pending += [(child, depth + 1) for child in node.value]


def _check_keys(mapping: MappingNode, source: str) -> None:
    """The library's own check passes over a mapping that has a `<<` key."""
    seen = set()
    for key in (key for key, _ in mapping.value if isinstance(key, ScalarNode)):
        if key.value in seen:
            raise InputError(f"{source}, line {key.start_mark.line + 1}: {key.value} is given twice.")
        seen.add(key.value)
