"""Brings messages and tools from OpenAI's, ShareGPT's and TRL's spellings to the one that chat templates read."""

import itertools
import unicodedata
from typing import Any

from jaxtrain.data.raw.loss_marks import numbers_in
from jaxtrain.data.raw.records import Message, RowError, decoded, shown

# Finding the replies renders a chat once or more for each of them.
MAX_MESSAGES = 10_000
EXAMPLE = '{"role": "user", "content": "..."}'
REASONING = ("reasoning_content", "thinking", "reasoning")
# Each says whether a message carries a loss.
_LOSS_FLAGS = ("weight", "train", "training", "loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask")
# Roles whose content is a call: ShareGPT's and ms-swift's.
_CALLERS = ("function_call", "tool_call")
# Roles that templates know, and that are never the model's.
_CONTEXT_ROLES = ("system", "developer", "user", "tool", "ipython", "environment", "context", "documents", "control")
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "ai", "model", "assistant"), "assistant"),
    **dict.fromkeys(_CALLERS, "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "tool"), "tool"),
    "system": "system",
}


def read_messages(value: Any, name: str) -> list[Message]:
    messages = decoded(value, name)
    if isinstance(messages, dict):
        messages = [messages]
    if not isinstance(messages, list):
        raise RowError(f"{name} must be a list of {EXAMPLE}, not {shown(value)}.")
    if len(messages) > MAX_MESSAGES:
        raise RowError(f"{name} has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}. Split the chat.")
    read: list[Message] = []
    for given in itertools.chain.from_iterable(map(_as_messages, messages)):
        message = _read_message(given)
        # ms-swift gives each call of one reply a message of its own.
        if isinstance(given, dict) and given.get("role") == "tool_call" and read and read[-1]["role"] == "assistant":
            read[-1] |= {"tool_calls": read[-1].get("tool_calls", []) + message.get("tool_calls", [])}
        else:
            read.append(message)
    return read


def _as_messages(given: Any) -> list[Any]:
    """ms-swift's ShareGPT form has a whole turn in each entry."""
    if isinstance(given, dict) and given.keys() >= {"human", "assistant"} and not given.keys() & {"role", "from"}:
        return [{"role": role, "content": given[role]} for role in ("system", "human", "assistant") if given.get(role)]
    return [given]


def check_roles(messages: list[Message]) -> None:
    """A speaker that nothing knows would carry no loss, so it may not stand where a reply belongs."""
    roles = [message["role"] for message in messages]
    for before, role, after in zip(roles, roles[1:], [*roles[2:], "user"], strict=False):
        if before in ("user", "tool") and after in ("user", "tool") and role not in ("assistant", *_CONTEXT_ROLES):
            raise RowError(
                f"a message of the role {shown(role)} answers a question, but only an assistant's is trained on. "
                'Give it "role": "assistant", with "weight": 0 if it is only context.'
            )


def spells_messages(text: str) -> bool:
    """Whether a field that may hold either text or messages holds messages as JSON."""
    if not text.lstrip().startswith(("[", "{")):
        return False
    try:
        return bool(read_messages(text, ""))
    except RowError:
        return False


def carries_loss(message: Message) -> bool:
    flags = {name: numbers_in(message[name]) for name in _LOSS_FLAGS if name in message}
    for name, value in flags.items():
        if value not in (0, 1):
            raise RowError(f"a message's {name} is {shown(message[name])}. It must be 1 to train on it, or 0 not to.")
    return message["role"] == "assistant" and all(flags.values()) and not message.get("masked")


def read_tools(row: dict[str, Any]) -> list[Any] | None:
    if tools := _objects(row.get("tools"), "tools"):
        return tools
    return [{"type": "function", "function": each} for each in _objects(row.get("functions"), "functions")] or None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects, of which the whole or each one may be a JSON string."""
    found = decoded(value, name) or []
    objects = [decoded(each, name) for each in (found if isinstance(found, list) else [found])]
    if not all(isinstance(each, dict) for each in objects):
        raise RowError(f'{name} must be a list of objects, as in [{{"name": "..."}}], not {shown(value)}.')
    return objects


def _read_message(given: Any) -> Message:
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = decoded(given, "a message")
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    is_sharegpt = "role" not in message
    role = message.pop("from", None) if is_sharegpt else message["role"]
    if not isinstance(role, str):
        raise RowError(f"a message must look like {EXAMPLE}, not {shown(given)}.")
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if role in _CALLERS:
        message["tool_calls"] = message.pop("content", None)
    elif "function_call" in message:
        call = message.pop("function_call")
        message["tool_calls"] = message.get("tool_calls") or call
    # Some templates have a role of their own named `observation` or `function`, but all newer ones read `tool`.
    message["role"] = _ROLES.get(role) or _ROLES.get(unicodedata.normalize("NFKC", role).strip(" .:").lower(), role)
    if calls := _objects(message.pop("tool_calls", None), "tool_calls"):
        message["tool_calls"] = [_read_call(call, wrap=role in _CALLERS or "function_call" in given) for call in calls]
    message |= _read_content(message)
    # As in `transformers`: templates differ in the name that they read.
    if (reasoning := next((message[name] for name in REASONING if name in message), None)) is not None:
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return message


def _read_call(call: dict[str, Any], wrap: bool) -> dict[str, Any]:
    if "function" in call:
        function = decoded(call["function"], "a tool call's function")
        if not isinstance(function, dict):
            raise RowError(f'a tool call\'s function must look like {{"name": "..."}}, not {shown(function)}.')
        return call | {"function": _read_call(function, wrap=False)}
    if isinstance(call.get("arguments"), str):
        arguments = decoded(call["arguments"], "a tool call's arguments")
        call = call | {"arguments": {} if arguments is None else arguments}
    return {"type": "function", "function": call} if wrap else call


def _read_content(message: Message) -> Message:
    content = message.get("content")
    if content is None and any(message.get(name) for name in ("tool_calls", "refusal", *REASONING)):
        return {"content": "" if message.get("tool_calls") else message.get("refusal", "")}
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        thoughts = [part for part in content if part.get("type") in REASONING]
        texts = [part.get("text") for part in content if part.get("type") not in REASONING]
        reasons = [part.get(part["type"], part.get("text")) for part in thoughts]
        if all(isinstance(text, str) for text in texts + reasons):
            return {"content": "".join(texts)} | ({"reasoning_content": "".join(reasons)} if reasons else {})
    # A tool's result may be any JSON value.
    if isinstance(content, str) or (message["role"] == "tool" and content is not None):
        return {"content": content}
    raise RowError(f"a message's content must be text, as in {EXAMPLE}, not {shown(content)}.")
