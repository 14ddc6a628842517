"""Rows that hold a prompt and its answer: chats and completions. A prompt comes once, wherever the row has it."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxtrain.data.raw.messages import carries_loss, check_roles, read_messages, read_tools, spells_messages
from jaxtrain.data.raw.records import (
    Chat,
    Completion,
    FilePosition,
    Message,
    RawRecord,
    RawRow,
    Remark,
    RowError,
    checked_unicode,
    decoded,
    shown,
)

Passage = str | list[Message]
"""A prompt or an answer."""

# The names of TRL, LLaMA-Factory, ms-swift and OpenRLHF. The first that a row fills is its prompt.
PROMPTS = (
    *("prompt", "instruction", "question", "conversations", "input"),
    *("query", "problem", "messages", "conversation", "context_messages", "context"),
)
ANSWERS = ("completion", "response", "output", "answer")
CHAT_FIELDS = ("system", "system_prompt", "history", "tools", "functions", "documents", "chat_template_kwargs")
JOINED = "the prompt was repeated in the answer, and is trained on once"
_QUESTIONS, _BESIDE_A_QUESTION = ("instruction", "question", "query", "problem"), ("input", "context")
# These would change what is rendered, not how.
_RESERVED = ("messages", "chat_template", "add_generation_prompt", "continue_final_message")


def read_chat(row: RawRow, fields: tuple[str, ...], place: FilePosition) -> list[RawRecord]:
    messages = read_messages(row[fields[0]], fields[0])
    other = completing_field(row, fields[0], messages)
    if other is None:
        return [chat_of(row, earlier_turns(row, messages), messages, place)]
    if other in ANSWERS:
        return [answered(row, messages, text_or_messages(row, other), place)]
    return [answered(row, read_prompt(row, other), messages, place)]


def completing_field(row: RawRow, field: str, messages: list[Message]) -> str | None:
    """The one that holds the last answer of these messages, or their question, if they lack it."""
    roles = [message["role"] for message in messages]
    if roles[-1:] != ["assistant"]:
        return first_filled(row, ANSWERS)
    is_bare = set(roles) <= {"system", "assistant"}
    return first_filled(row, [name for name in PROMPTS if name != field]) if is_bare else None


def read_completion(row: RawRow, fields: tuple[str, ...], place: FilePosition) -> list[RawRecord]:
    prompt = read_prompt(row, fields[0])
    if isinstance(prompt, str) and isinstance(row[fields[1]], str):  # Even if it spells messages: it may be meant to.
        whole = string(row, fields[1])
        # A text may well begin with the one word that prompted it.
        is_joined = begins_with(whole, prompt) and (len(prompt) >= 8 or not prompt.strip().isalnum())
        completion = Completion(place, prompt, whole.removeprefix(prompt) if is_joined else whole)
        return [completion, *[Remark(place, JOINED)] * is_joined, *lost_prompts(row, [prompt, whole], place)]
    chat = answered(row, prompt, text_or_messages(row, fields[1]), place)
    return [chat, *lost_prompts(row, [chat.messages], place)]


def string(row: RawRow, name: str) -> str:
    if not isinstance(row[name], str):
        raise RowError(f"{name} must be a string, not {shown(row[name])}. Put it in quotes.")
    return checked_unicode(row[name])


def first_filled(row: RawRow, names: Sequence[str]) -> str | None:
    return next((name for name in names if row.get(name)), None)


def text_or_messages(row: RawRow, name: str) -> Passage:
    if isinstance(row[name], list | dict) or (isinstance(row[name], str) and spells_messages(row[name])):
        return read_messages(row[name], name)
    return string(row, name)


def read_prompt(row: RawRow, name: str) -> Passage:
    """Only `prompt` can be bare text, and only in a row that has nothing for a chat template."""
    prompt = text_or_messages(row, name)
    if isinstance(prompt, list):
        return earlier_turns(row, prompt) + prompt
    if name == "prompt" and not any(row.get(field) for field in CHAT_FIELDS):
        return prompt
    more = [string(row, field) for field in _BESIDE_A_QUESTION if name in _QUESTIONS and row.get(field)]
    more = [text for text in more if name == "instruction" or text not in prompt]
    return [*_history(row), {"role": "user", "content": "\n\n".join(filter(None, [prompt, *more]))}]


def begins_with(text: str, prompt: str) -> bool:
    """Whether it is the prompt and more, and not merely a longer word."""
    joint = text[len(prompt) - 1 : len(prompt) + 1]
    is_one_word = joint.isascii() and joint.isalnum()
    return bool(prompt.strip()) and len(text) > len(prompt) and text.startswith(prompt) and not is_one_word


def answered(row: RawRow, prompt: Passage, answer: Passage, place: FilePosition) -> Chat:
    context = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(answer, str):
        return chat_of(row, context, [{"role": "assistant", "content": answer}], place)
    if answer and answer[0]["role"] == "system":
        context, answer = [answer[0], *(each for each in context if each != answer[0])], answer[1:]
    return chat_of(row, context, answer[_repeated(context, answer) :], place)


def _repeated(prompt: list[Message], answer: list[Message]) -> int:
    """How many of the answer's first messages repeat the end of the prompt."""
    if not answer or answer[0]["role"] == "assistant":
        return 0
    counts = (count for count in range(min(len(prompt), len(answer) - 1), 0, -1) if prompt[-count] == answer[0])
    return next((count for count in counts if prompt[-count:] == answer[:count]), 0)


def chat_of(row: RawRow, context: list[Message], rest: list[Message], place: FilePosition) -> Chat:
    """No reply in the `context` carries a loss."""
    check_roles(context[-1:] + rest)
    system = first_filled(row, ("system", "system_prompt"))
    if system and not any(message["role"] == "system" for message in context + rest):
        context = [{"role": "system", "content": string(row, system)}, *context]
    trained = [index for index, message in enumerate(rest, len(context)) if carries_loss(message)]
    variables = decoded(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise RowError(f'chat_template_kwargs must look like {{"enable_thinking": false}}, not {shown(variables)}.')
    for name in (name for name in _RESERVED if variables.get(name)):
        raise RowError(f"chat_template_kwargs holds {name}, which a row cannot set. Remove it.")
    variables = {name: value for name, value in variables.items() if name not in _RESERVED}
    tools = read_tools({"tools": variables.pop("tools", None)}) or read_tools(row)
    documents = row.get("documents")
    if isinstance(documents, str):
        documents = decoded(documents, "documents") if documents.lstrip().startswith("[") else None
    if documents and isinstance(documents, list):
        variables.setdefault("documents", documents)
    return Chat(place, context + rest, trained, tools, variables)


def lost_prompts(row: RawRow, kept: Sequence[Passage], place: FilePosition) -> list[Remark]:
    """A remark for each further field with a prompt's name whose text is in none of what was `kept`."""
    names = [name for name in PROMPTS if row.get(name)]
    if len(names) < 2:
        return []
    texts = [text.strip() for part in kept for text in texts_in(part) if text.strip()]
    prose = list(filter(is_prose, texts))

    def is_lost(text: str) -> bool:
        """A field may also hold the prompt inside a wording of its own."""
        return is_prose(text) and not any(text.strip() in each for each in texts) and not any(map(text.count, prose))

    return [
        Remark(place, f"warning: {name} holds more of a prompt, which is not used", "fields")
        for name in names
        if any(map(is_lost, texts_in(row[name])))
    ]


def texts_in(value: Any) -> Iterator[str]:
    """A text itself, or those of messages."""
    if isinstance(value, str) and not spells_messages(value):
        yield value
    elif isinstance(value, str | list | dict):
        try:
            messages = read_messages(value, "")
        except RowError:
            yield from (each for each in value if isinstance(each, str) and isinstance(value, list))
        else:
            yield from (message["content"] for message in messages if isinstance(message["content"], str))


def is_prose(text: str) -> bool:
    """Unlike a name, a number or a category."""
    text = text.strip()
    return text.count(" ") >= 2 or text.endswith(("?", "？")) or (len(text) >= 8 and not text.isascii())


def _history(row: RawRow) -> list[Message]:
    history = decoded(row.get("history"), "history") or []
    if not (isinstance(history, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in history)):
        raise RowError(f'history must be a list of ["question", "answer"], not {shown(history)}.')
    turns = [
        {"role": role, "content": text}
        for turn in history
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    return read_messages(turns, "history")


def earlier_turns(row: RawRow, messages: list[Message]) -> list[Message]:
    """The row's `history`, unless the messages have it already, as those that were made from it do."""
    roles = [message["role"] for message in messages]
    is_one_turn = roles[:1] == ["user"] and roles.count("user") == 1
    history = row.get("history")
    return (
        _history(row)
        if is_one_turn and isinstance(history, list) and all(isinstance(each, list) for each in history)
        else []
    )
