"""Renders a chat through a tokenizer's Jinja template, in a sandbox."""

import datetime
import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser

from jaxtrain.data.raw.records import Message, RowError
from jaxtrain.data.tokenising import limited_jinja
from jaxtrain.errors import InputError

# Noncharacters, which Unicode keeps for a program's own use.
OPEN, CLOSE, STAND_IN = "\ufdd0", "\ufdd1", "\ufdd2"
# Some templates print today's date. A fixed one keeps a file's tokens the same from day to day.
_TODAY = datetime.datetime(2025, 1, 1)
_QUESTION, STAND_IN_REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": STAND_IN}
_CALL = {"id": "a00000000", "type": "function", "function": {"name": "f", "arguments": {}}}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}`, with which some templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [nodes.Output([nodes.Const(OPEN)]), *body, nodes.Output([nodes.Const(CLOSE)])]


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's filter, this escapes no HTML and keeps the keys' order, as templates expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(
        self, source: str, variables: dict[str, str], special_tokens: Iterable[str], added_tokens: Iterable[str]
    ) -> None:
        environment = limited_jinja.LimitedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(variables, raise_exception=_refuse, strftime_now=_TODAY.strftime)
        try:
            self._template = environment.limited_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None
        except (SyntaxError, RecursionError, MemoryError):  # From Python, which compiles what Jinja makes of it.
            raise InputError(
                "the chat template is nested too deeply, or has a break outside a loop. Mend it."
            ) from None
        special = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)"
        self.source, self.words = source, set(re.findall(r"\w+", source))
        self.bos_token, self.eos_token = variables.get("bos_token", ""), variables.get("eos_token", "")
        self.added = tuple(sorted(filter(str.strip, {*added_tokens, self.eos_token}), key=len, reverse=True))
        """The tokens that are never split, special or not."""
        self.special = re.compile(rf"\s*({special})")
        """Matches a special token, with any space before it."""

    def prompt(self, messages: list[Message]) -> str:
        """The chat, up to where the assistant's next reply would begin."""
        return unmarked(self.render(messages, {}, prompting=True))

    @cached_property
    def closing(self) -> str | None:
        """What the template writes after a last reply, up to its first special token. None if it cannot be probed."""
        return self._closing_before([])

    @cached_property
    def earlier_closing(self) -> str | None:
        """The same, for a reply that a question follows."""
        return self._closing_before([_QUESTION])

    @cached_property
    def closes_replies(self) -> bool:
        return any(token in (self.closing or "") for token in self.added)

    @cached_property
    def turn_openers(self) -> tuple[str, str]:
        """If it closes no reply: the token that follows an answer, and the one that follows a call. Or empty."""
        if self.closes_replies or self.closing is None:
            return "", ""
        answered = self._probe([_QUESTION, STAND_IN_REPLY, _QUESTION]) or ""
        after_answer = self._first_token(answered.partition(STAND_IN)[2].lstrip().removeprefix(self.closing.strip()))
        call = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
        result = {"role": "tool", "content": "?", "tool_call_id": _CALL["id"], "name": "f"}
        called, returned = (self._probe(each) or "" for each in (call, [*call, result]))
        is_prefix = called and returned.startswith(called.rstrip())
        return after_answer, (is_prefix and self._first_token(returned[len(called.rstrip()) :])) or after_answer

    @cached_property
    def end_tokens(self) -> tuple[str, ...]:
        """The tokenizer's, and those with which the template ends a turn."""
        closing = (token for token in self.added if (self.closing or "").rstrip().endswith(token))
        return tuple(filter(None, dict.fromkeys([self.eos_token, *closing, *self.turn_openers])))

    @cached_property
    def around_question(self) -> tuple[str, str]:
        """What a prompt of one message has before it, less any start token, and after it."""
        before, _, after = (self._probe([_QUESTION | {"content": STAND_IN}], prompting=True) or "").partition(STAND_IN)
        return before.removeprefix(self.bos_token), after

    @cached_property
    def prints_start(self) -> bool:
        return (self._probe([_QUESTION], prompting=True) or "").startswith(self.bos_token)

    @cached_property
    def reply_header(self) -> str:
        """What a prompt ends with, if that begins with a special token."""
        asked, prompt = (self._probe([_QUESTION], prompting) or "" for prompting in (False, True))
        header = prompt.removeprefix(asked)
        return header if header != prompt and self.special.match(header) else ""

    def _closing_before(self, later: list[Message]) -> str | None:
        if (text := self._probe([_QUESTION, STAND_IN_REPLY, *later])) is None:
            return None
        closing = text.partition(STAND_IN)[2]
        end_token = self.special.search(closing)
        return closing[: end_token.end()] if end_token else closing

    def _first_token(self, text: str) -> str:
        return next(filter(text.lstrip().startswith, self.added), "")

    def _probe(self, messages: list[Any], prompting: bool = False) -> str | None:
        try:
            return unmarked(self.render(messages, {}, prompting))
        except RowError:  # It insists on tools, or on a system message.
            return None

    def render(self, messages: list[Message], variables: dict[str, Any], prompting: bool = False) -> str:
        """The text, with `OPEN` and `CLOSE` around whatever the template marks as the assistant's."""
        given = {"messages": messages, "add_generation_prompt": prompting}
        try:
            return limited_jinja.render(self._template, {"tools": None, "documents": None} | variables | given)
        except limited_jinja.Runaway:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RowError(f"the chat template refuses these messages: {str(error)[:300].rstrip('.')}.") from None


def unmarked(text: str) -> str:
    return text.replace(OPEN, "").replace(CLOSE, "")
