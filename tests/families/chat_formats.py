"""For each model type, a chat format with the habits of its publisher's."""

from typing import NamedTuple

from tests.data import templates


class Format(NamedTuple):
    template: str
    special: list[str]
    stops: tuple[str, ...] = ()
    """Those that the model names, beside the end of a text. A base model names none."""
    prints_reasoning: bool = False


_CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
_LLAMA = (
    "{% for m in messages %}<|header|>{{ m.role }}<|body|>{{ m.content | trim if m.content }}"
    + _CALLS
    + "{{ '<|eom|>' if m.tool_calls else '<|eot|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|header|>assistant<|body|>{% endif %}"
)
# Nothing opens a reply, and the end of a text ends it.
_MISTRAL = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% else %}{{ m.content or '' }}{{ '[CALLS]' if m.tool_calls }}" + _CALLS + "{{ eos_token }}{% endif %}{% endfor %}"
)
# The assistant has another name, and a line end follows the token that ends its turn.
_GEMMA = (
    "{% for m in messages %}<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ m.content | trim if m.content }}"
    + _CALLS
    + "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
# The end of a text follows the last turn's own end.
_PHI = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content or '' }}" + _CALLS + "<|end|>\n{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"
)
# The roles are plain text, and a line end follows all but the last reply's end.
_OLMO = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content or '' }}" + _CALLS + "{% if m.role == 'assistant' %}"
    "{{ eos_token }}{{ '\n' if not loop.last }}{% else %}{{ '\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

MISTRAL = Format(_MISTRAL, ["[INST]", "[/INST]", "[RESULT]", "[/RESULT]", "[CALLS]"])
GEMMA = Format(_GEMMA, ["<turn>", "<end_of_turn>"])
OLMO = Format(_OLMO, [])
QWEN_BASE = Format(*templates.QWEN, prints_reasoning=True)
QWEN = QWEN_BASE._replace(stops=("<|im_end|>",))
FORMATS = {
    "qwen3": QWEN_BASE,
    "gpt_oss": Format(*templates.HARMONY, ("<|return|>", "<|call|>"), True),
    "llama": Format(_LLAMA, ["<|header|>", "<|body|>", "<|eom|>", "<|eot|>"]),
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "mixtral": MISTRAL,
    "qwen2": QWEN_BASE,
    "qwen2_moe": QWEN,
    "qwen3_moe": QWEN,
    "smollm3": QWEN,
    "phi3": Format(_PHI, ["<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"], ("<|end|>",)),
    "gemma2": GEMMA,
    "gemma3_text": GEMMA._replace(stops=("<end_of_turn>",)),
    "olmo2": OLMO,
    "olmo3": QWEN,
    "deepseek_v3": Format(*templates.DEEPSEEK),
    "glm4_moe": Format(*templates.GLM, ("<|user|>", "<|observation|>"), True),
}
FORMATS |= dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "lfm2", "kimi_linear"], QWEN)
FORMATS |= dict.fromkeys(["granite", "granitemoehybrid", "minimax_m2"], OLMO)
FORMATS |= {
    "llama4_text": FORMATS["llama"],
    "gemma4_text": FORMATS["gemma3_text"],
    "ministral3": MISTRAL,
    "glm4_moe_lite": FORMATS["glm4_moe"],
}
