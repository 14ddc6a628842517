"""From a row's messages to the text to tokenise, the parts of it that carry a loss, and what was lost on the way."""

import collections
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxtrain.data.raw.records import Chat, ChatText, Message, Remark, RowError, checked_unicode
from jaxtrain.data.tokenising.chat import ChatTemplate
from jaxtrain.data.tokenising.long_chats import find_replies
from jaxtrain.data.tokenising.markup import without_markup
from jaxtrain.data.tokenising.omissions import CALLS, Omission, omissions, prints_reasoning
from jaxtrain.data.tokenising.replies import RenderedChat, Span
from jaxtrain.data.tokenising.tokenizer import Tokenizer
from jaxtrain.errors import InputError

_OTHER_TEMPLATE = "data.chat_template (--chat-template for prepare) names another"
_EARLIER_REASONING = "the reasoning of earlier turns"


def chat_text(chat: Chat, tokenizer: Tokenizer) -> ChatText:
    template = tokenizer.template_for(has_tools=chat.tools is not None)
    messages = without_markup(chat.messages, template)
    rendered, lost = _rendered(template, messages, chat.variables | {"tools": chat.tools})
    silent = _silent_replies(messages, lost).intersection(chat.trained)
    replies = find_replies(rendered, [index for index in chat.trained if index not in silent])
    if not any(start < stop for start, stop in replies):
        raise RowError(_nothing_to_train(chat, bool(silent)))
    text, replies = _with_ends(rendered, replies)
    remarks = [
        Remark(chat.place, f"{'warning: ' * bool(kind)}the chat template does not print {what}", kind)
        for what, kind in dict.fromkeys(each[:2] for each in _judged(lost, rendered, chat.trained))
    ]
    notes = {
        "a reply that holds only such tool calls carries no loss": bool(silent),
        "the template's own markup was taken out of a message": messages is not chat.messages,
        "the template leaves the last reply open, so the token that ends a turn was added": text != rendered.text,
    }
    remarks += [Remark(chat.place, note) for note, applies in notes.items() if applies]
    return ChatText(chat.place, checked_unicode(text), replies, remarks, chat.weight)


def prompt_text(chat: Chat, tokenizer: Tokenizer) -> str:
    """Up to where the assistant's next reply would begin."""
    template = tokenizer.template_for(has_tools=chat.tools is not None)
    rendered, lost = _rendered(
        template, without_markup(chat.messages, template), chat.variables | {"tools": chat.tools}
    )
    for omission in (it for it in lost if it.kind and it.kind != "reasoning"):
        raise RowError(f"the chat template does not print {omission.what}. Take that out of the row.")
    return checked_unicode(rendered.render(rendered.messages, prompting=True))


def _rendered(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any]
) -> tuple[RenderedChat, list[Omission]]:
    """In the first spelling that the template takes and whose calls it prints, or else in the first that it takes."""
    taken: list[tuple[RenderedChat, list[Omission]]] = []
    refusals: list[RowError] = []
    for null_content in (False, True):  # Some templates print calls only beside a null content.
        try:
            rendered = _as_given_or_as_strings(template, messages, variables, null_content)
            taken.append((rendered, omissions(rendered)))
            if not any(each.what == CALLS for each in taken[-1][1]):
                return taken[-1]
        except RowError as error:
            refusals.append(error)
        if not any("tool_calls" in message for message in messages):
            break
    if not taken:
        raise refusals[0]
    return min(taken, key=lambda each: sum(omission.what == CALLS for omission in each[1]))


def _as_given_or_as_strings(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], null_content: bool
) -> RenderedChat:
    try:
        return RenderedChat(template, messages, variables, null_content)
    except RowError:
        # Some templates can only join strings.
        if (as_strings := list(map(_with_json_strings, messages))) == messages:
            raise
        return RenderedChat(template, as_strings, variables, null_content)


def _silent_replies(messages: list[Message], lost: list[Omission]) -> set[int]:
    """Those of which nothing is printed, since they hold only calls. They would teach the model to say nothing."""
    lost_calls = collections.Counter(each.message for each in lost if each.what == CALLS)
    lost_reasoning = {each.message for each in lost if each.what == "reasoning"}
    return {
        index
        for index, count in lost_calls.items()
        if index is not None
        and count == len(messages[index]["tool_calls"])
        and not str(messages[index]["content"]).strip()
        and (index in lost_reasoning or not messages[index].get("reasoning_content"))
    }


def _judged(lost: list[Omission], chat: RenderedChat, trained: list[int]) -> Iterator[Omission]:
    """Nothing after the last trained reply matters, and templates drop earlier turns' reasoning by design."""
    last_question = max((index for index, each in enumerate(chat.messages) if each["role"] == "user"), default=-1)
    has_loss = set(trained)
    for omission in lost:
        index = omission.message
        if index is not None and index > trained[-1]:
            continue
        if omission.kind == "reasoning" and index is not None:
            is_last = index == len(chat.messages) - 1
            is_earlier = index < last_question and index < trained[-1]
            if index not in has_loss or is_earlier or (not is_last and prints_reasoning(chat, index)):
                omission = Omission(_EARLIER_REASONING, None)
        yield omission


def _with_ends(chat: RenderedChat, replies: list[Span]) -> tuple[str, list[Span]]:
    """Where the template ends no reply, the model's turn ends with the token that opens the next, as in GLM.

    If no token opens it either, the tokenizer's end token follows the last reply.
    """
    template, text = chat.template, chat.text
    if template.closes_replies:
        return text, replies
    after_answer, after_call = template.turn_openers
    openers = tuple(filter(None, (after_answer, after_call)))
    if openers:
        opener = re.compile(rf"\s*({'|'.join(map(re.escape, openers))})")
        for index, (start, stop) in enumerate(replies):
            if not text.endswith(openers, start, stop) and (found := opener.match(text, stop)):
                replies[index] = start, found.end()
    start, stop = replies[-1]
    # A template that refuses to be probed may end its replies all the same.
    ends = template.added if template.closing is None else (*openers, *template.end_tokens)
    if text[stop:].strip() or text[start:stop].rstrip().endswith(ends):
        return text, replies
    end = (after_call if "tool_calls" in chat.messages[-1] else after_answer) or template.eos_token
    if not end:
        raise InputError(
            "neither the chat template nor the tokenizer has a token that ends a reply, so the model could not learn "
            "to stop. Name an eos_token in the tokenizer's tokenizer_config.json."
        )
    return text + end, [*replies[:-1], (start, len(text + end))]


def _nothing_to_train(chat: Chat, calls_were_lost: bool) -> str:
    if calls_were_lost:
        return f"the chat template does not print tool calls, and the chat has no other reply. {_OTHER_TEMPLATE}."
    roles = ", ".join(dict.fromkeys(message["role"][:20] for message in chat.messages)) or "none"
    return (
        f"the rendered chat has no assistant's token to train on (its roles: {roles}). "
        'Give it a message with "role": "assistant", and no weight of 0, that the chat template prints.'
    )


def _with_json_strings(message: Message) -> Message:
    def spelled(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    def spelled_call(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": spelled_call(call["function"])}
        return call | {"arguments": spelled(call["arguments"])} if "arguments" in call else call

    calls = {"tool_calls": list(map(spelled_call, message["tool_calls"]))} if "tool_calls" in message else {}
    return message | calls | {"content": spelled(message["content"])}
