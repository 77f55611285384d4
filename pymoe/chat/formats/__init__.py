"""The chat formats, a module each, and how to tell which one a template asks for."""

from pymoe.chat.format import Format
from pymoe.chat.formats.deepseek import DeepSeek
from pymoe.chat.formats.deepseek_dsml import Dsml
from pymoe.chat.formats.gemma4 import Gemma4
from pymoe.chat.formats.glm import Glm
from pymoe.chat.formats.granite import Granite
from pymoe.chat.formats.harmony import Harmony
from pymoe.chat.formats.harmony_xml import HarmonyXml
from pymoe.chat.formats.hermes import Hermes
from pymoe.chat.formats.kimi import Kimi
from pymoe.chat.formats.llama import Llama
from pymoe.chat.formats.mistral import Mistral
from pymoe.chat.formats.qwen_xml import QwenXml
from pymoe.chat.values import Tools
from pymoe.errors import InputError
from pymoe.results import Reply

#: The first wins whose signs are in the template. The architecture does not tell: fine-tunes change format.
FORMATS: dict[str, type[Format]] = {
    format.name: format
    for format in (
        HarmonyXml,
        Harmony,
        Dsml,
        Gemma4,
        QwenXml,
        Glm,
        DeepSeek,
        Kimi,
        Mistral,
        Hermes,
        Granite,
        Llama,
        Format,
    )
}


def detect_format(template: str) -> str:
    """The name of the format that the source of a chat template writes."""
    return next(name for name, format in FORMATS.items() for row in format.signs if all(s in template for s in row))


def parse_reply(text: str, format: str = "harmony-xml", tools: Tools | None = None, *, prompt: str = "") -> Reply:
    """Splits generated text, with its control tokens, into content, reasoning and calls of the OpenAI-style `tools`.

    Whatever cannot be read as a call comes back as content. Give the `prompt` if it may have opened the reasoning.
    """
    if not isinstance(text, str):
        raise InputError(f"the reply is of type {type(text).__name__}; expected a string")
    if not isinstance(format, str) or format not in FORMATS:
        raise InputError(f"format is {format!r}; expected one of {', '.join(FORMATS)}")
    parser = FORMATS[format].parser(tools, in_reasoning=FORMATS[format]().opens_reasoning(prompt))
    parser.push(text)
    parser.finish()
    return parser.reply
