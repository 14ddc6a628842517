"""Takes a template's own markup out of messages that already have it, so that none is printed twice."""

from jaxtrain.data.raw.records import Message, RowError
from jaxtrain.data.tokenising.chat import ChatTemplate


def without_markup(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """The same list, if there is none."""
    contents = [_content_of(message, template, index == 0) for index, message in enumerate(messages)]
    if all(content == message["content"] for content, message in zip(contents, messages, strict=True)):
        return messages
    return [message | {"content": content} for content, message in zip(contents, messages, strict=True)]


def _content_of(message: Message, template: ChatTemplate, is_first: bool) -> object:
    content = message["content"]
    if not isinstance(content, str) or message["role"] == "tool":
        return content
    if is_first and template.prints_start:
        content = content.removeprefix(template.bos_token)
    if message["role"] == "assistant":
        return _bare_reply(content, template)
    return _bare_question(content, template) if message["role"] == "user" else content


def _bare_reply(content: str, template: ChatTemplate) -> str:
    content = content.removeprefix(template.reply_header)
    while (trimmed := content.rstrip()).endswith(template.end_tokens):
        content = trimmed.removesuffix(next(filter(trimmed.endswith, template.end_tokens)))
    return content


def _bare_question(content: str, template: ChatTemplate) -> str:
    before, after = template.around_question
    if not (before.strip() and after.strip()):
        return content
    before, after, text = before.lstrip(), after.rstrip(), content.strip().removeprefix(template.bos_token)
    if (
        text.startswith(before)
        and text.endswith(after)
        and not template.special.search(text, len(before), len(text) - len(after))
    ):
        return text[len(before) : -len(after)]
    opening = template.special.match(before)
    if opening and text.startswith(opening[0]) and text.endswith((after, *template.end_tokens)):
        raise RowError(
            "a user's message is a whole chat that the template has already printed, so it would be printed twice. "
            "Give the messages without markup, or only prompt and completion, as two strings."
        )
    return content
