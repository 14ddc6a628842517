"""Small chat templates, each with one habit of the published ones."""


def _template(body, before="", first=""):
    return (
        f"{before}{{% for m in messages %}}<|start|>{{{{ m.role }}}}:{first}{body}<|end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
    )


_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
_TOOLS = "{% for tool in tools or [] %}[{{ tool | tojson }}]{% endfor %}"

PLAIN = _template("{{ m.content }}")
WITH_TOOLS = _template("{{ m.content }}" + _CALLS, _TOOLS)
NUMBERS_CALLS = _template(
    "{{ m.content }}{% for c in m.tool_calls %}{% set s.n = s.n + 1 %}#{{ s.n }} {{ c.function.name }}{% endfor %}",
    "{% set s = namespace(n=0) %}",
)
CHECKS_ORDER = _template(
    "{{ m.content }}" + _CALLS,
    first="{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}",
)
# No shorter chat is the beginning of a longer one: its last reply is written differently, and an end token follows.
REWRITES_THE_LAST = (
    _template("{{ m.content }}" + _CALLS, first="{% if loop.last and m.role == 'assistant' %}(now){% endif %}")
    + "{% if not add_generation_prompt %}\n\n{{ eos_token }}{% endif %}"
)
JOINS_STRINGS = _template("{{ '' + m.content }}{% for c in m.tool_calls %}{{ '!' + c.function.arguments }}{% endfor %}")
CUTS_REASONING = _template("{{ m.content.split('</think>')[-1] }}")
REASONS = _template("{% if m.reasoning_content and not brief %}({{ m.reasoning_content }}){% endif %}{{ m.content }}")
MARKS_REPLIES = (
    "{% for m in messages %}<|start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)

# These behave like their publishers', and come with the special tokens that they need.

# gpt-oss: reasoning is a message of its own, kept until an answer follows, and the last answer ends otherwise.
HARMONY = (
    "{% set s = namespace(answered=-1) %}{% for m in messages %}"
    "{% if m.role == 'assistant' and not m.tool_calls %}{% set s.answered = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    "{% else %}{% set is_final = loop.last and not add_generation_prompt %}"
    "{% if m.thinking and (is_final or loop.index0 > s.answered) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>assistant"
    "{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|channel|>commentary<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_final else '<|end|>' }}{% endif %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|return|>", "<|call|>"],
)
_LAST_QUESTION = (
    "{% set s = namespace(asked=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set s.asked = loop.index0 %}{% endif %}{% endfor %}"
)
_TAGGED_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_THOUGHT = "<think>{{ m.reasoning_content if loop.index0 > s.asked }}</think>"
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# GLM-4.5: nothing ends a reply but the next speaker's token.
GLM = (
    _LAST_QUESTION + "{% for m in messages %}{% if m.role == 'tool' %}"
    "{% if loop.previtem.role != 'tool' %}<|observation|>{% endif %}{{ m.content }}{% else %}<|{{ m.role }}|>"
    "{% if m.role == 'assistant' %}" + _THOUGHT + "{% endif %}{{ m.content }}" + _TAGGED_CALLS + "{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", *_TAGS],
)
# Qwen3: only the replies after the last question keep their reasoning.
QWEN = (
    _LAST_QUESTION + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > s.asked %}" + _THOUGHT + "{% endif %}"
    "{{ m.content }}" + _TAGGED_CALLS + "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ["<|im_start|>", "<|im_end|>", *_TAGS],
)
# DeepSeek-V3: calls are printed only beside a null content, and their arguments must be a string.
DEEPSEEK = (
    "{% for m in messages %}{% if m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}{% else %}<|assistant|>"
    "{% if m.content is none %}{% for c in m.tool_calls %}{{ '<|call|>' + c.function.name + c.function.arguments }}"
    "{% endfor %}{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    ["<|system|>", "<|user|>", "<|tool|>", "<|assistant|>", "<|call|>"],
)
