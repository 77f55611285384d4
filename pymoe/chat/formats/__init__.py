"""The chat formats, and how to tell which one a template asks for."""

from pymoe.chat.format import Format
from pymoe.chat.formats.gemma4 import GEMMA4
from pymoe.chat.formats.harmony import HARMONY
from pymoe.chat.formats.harmony_xml import HARMONY_XML
from pymoe.chat.formats.laid_out import LAID_OUT
from pymoe.chat.formats.minimax_m3 import MINIMAX_M3
from pymoe.chat.formats.python_calls import LFM2, LLAMA
from pymoe.chat.values import Tools
from pymoe.errors import InputError
from pymoe.results import Reply

#: The first wins whose signs are in the template. The architecture does not tell: fine-tunes change format.
FORMATS: dict[str, Format] = {
    format.name: format for format in (HARMONY_XML, HARMONY, GEMMA4, MINIMAX_M3, *LAID_OUT, LFM2, LLAMA, Format())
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
    parser = FORMATS[format].parser(tools, in_reasoning=FORMATS[format].opens_reasoning(prompt))
    parser.push(text)
    parser.finish()
    return parser.reply
