"""Templates for a file that has none, chosen by the markers in its vocabulary. They state only the turns."""

import warnings

from pymoe.errors import ModelError
from pymoe.text.tokenizer import Tokenizer

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_DEEPSEEK = (
    "{# ｜DSML｜tool_calls #}{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' and loop.first %}{{ m.content }}"
    "{% elif m.role == 'user' %}<｜User｜>{{ m.content }}"
    "{% elif m.role == 'tool' %}{{ '\\n\\n' if loop.previtem and loop.previtem.role == 'tool' else '<｜User｜>' }}"
    "<tool_result>{{ m.content }}</tool_result>"
    "{% elif m.role == 'assistant' %}<｜Assistant｜></think>{{ m.content }}<｜end▁of▁sentence｜>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}{% endif %}"
)
_GEMMA = (
    "{# <|tool_call>call: <|channel>thought #}{{ bos_token }}{% set opens = messages[0].role == 'system' %}"
    "{% if opens or enable_thinking %}<|turn>system\n{{ '<|think|>\\n' if enable_thinking else '' }}"
    "{{ messages[0].content if opens else '' }}<turn|>\n{% endif %}"
    "{% for m in messages if m.role in ('user', 'assistant') %}"
    "<|turn>{{ 'user' if m.role == 'user' else 'model' }}\n{{ m.content }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}"
    "{% endif %}"
)
_HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "{% for m in messages %}<|start|>{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}"
    "assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% else %}{% if m.role == 'assistant' %}assistant<|channel|>final"
    "{% elif m.role == 'tool' %}functions.{{ m.name + '' }} to=assistant<|channel|>commentary"
    "{% else %}{{ 'user' if m.role == 'user' else 'developer' }}{% endif %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_KIMI = """\
{% macro tag(name, attributes='') %}<|open|>{{ name }}{{ attributes }}<|sep|>{{ caller() }}<|close|>{{ name }}<|sep|>\
{% endmacro %}\
{% set kinds = {'"': 'string', '{': 'object', '[': 'array', 't': 'boolean', 'f': 'boolean', 'n': 'null'} %}\
{% for m in messages %}{% call tag('message', ' role="%s"' % m.role) %}{% if m.role == 'assistant' %}\
{% if thinking is not false %}{% call tag('think') %}{{ m.reasoning_content }}{% endcall %}{% endif %}\
{% call tag('response') %}{{ m.content }}{% endcall %}{% if m.tool_calls %}{% call tag('tools') %}\
{% for c in m.tool_calls %}{% call tag('call', ' tool="%s" index="%d"' % (c.function.name, loop.index)) %}\
{% for key, value in c.function.arguments.items() %}{% set json = value | tojson %}\
{% call tag('argument', ' key="%s" type="%s"' % (key, kinds.get(json[0], 'number'))) %}\
{{ value if value is string else json }}{% endcall %}{% endfor %}{% endcall %}{% endfor %}{% endcall %}{% endif %}\
{% else %}{{ m.content }}{% endif %}{% endcall %}<|end_of_msg|>{% endfor %}{% if add_generation_prompt %}\
<|open|>message role="assistant"<|sep|><|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>{% endif %}"""
#: The first is taken whose markers are all tokens.
_BY_MARKERS = {
    ("<｜User｜>", "｜DSML｜"): _DEEPSEEK,
    ("<|turn>", "<|channel>"): _GEMMA,
    ("<|open|>", "<|sep|>", "<|end_of_msg|>"): _KIMI,
    ("<|im_start|>",): _CHATML,
    ("<|start|>", "<|channel|>", "<|constrain|>"): _HARMONY,
}
#: Tokens of other families, whose turns ChatML would not mark.
_TURN_MARKERS = (
    *("<｜Assistant｜>", "<|assistant|>", "<|im_assistant|>", "<assistant>", "<｜hy_Assistant:opensource｜>", "<role>"),
    *("<|start_header_id|>", "<|header_start|>", "<|start_of_role|>", "<start_of_turn>", "[INST]", "]~b]"),
)
_REMEDY = "give its own with --chat-template-file or chat_template=, or complete raw text"


def builtin_template(tokenizer: Tokenizer) -> str:
    return next((source for markers, source in _BY_MARKERS.items() if _has(tokenizer, *markers)), _CHATML)


def refuse_foreign_markers(tokenizer: Tokenizer) -> None:
    """Raise if a model that was trained on another family's markers would get ChatML."""
    if builtin_template(tokenizer) is _CHATML and not _has(tokenizer, "<|im_start|>"):
        for marker in (marker for marker in _TURN_MARKERS if _has(tokenizer, marker)):
            raise ModelError(f"the model has no chat template, and its markers, such as {marker}, need one; {_REMEDY}")


def warn_of_guess(tokenizer: Tokenizer) -> None:
    """Warn unless the model has ChatML's markers, for which there is only one way to write turns."""
    if builtin_template(tokenizer) is not _CHATML:
        guess = "a plain one with its markers is used"
    elif not _has(tokenizer, "<|im_start|>"):
        guess = "ChatML is tried, though it has no markers for turns"
    else:
        return
    warnings.warn(f"the model has no chat template, so {guess}; {_REMEDY}", stacklevel=2)


def _has(tokenizer: Tokenizer, *markers: str) -> bool:
    return all([type(piece) for piece in tokenizer.specials.split(marker)] == [int] for marker in markers)
