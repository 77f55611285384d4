"""The reply formats by name, and how to tell which one a chat template asks for."""

from collections.abc import Iterable

from pymoe.errors import InputError
from pymoe.text.replies.deepseek import CALLS_BEGIN, DeepSeekParser, DsmlParser
from pymoe.text.replies.gemma import GemmaParser
from pymoe.text.replies.glm import GlmParser
from pymoe.text.replies.granite import GraniteParser
from pymoe.text.replies.harmony import HarmonyParser
from pymoe.text.replies.harmony_xml import HarmonyXmlParser
from pymoe.text.replies.llama import LlamaParser
from pymoe.text.replies.parser import ReplyParser
from pymoe.text.replies.qwen import HermesParser, QwenXmlParser
from pymoe.text.replies.reply import Reply
from pymoe.text.replies.tagged import TaggedParser
from pymoe.text.replies.values import Tools

FORMATS: dict[str, type[ReplyParser]] = {
    "harmony-xml": HarmonyXmlParser,
    "harmony": HarmonyParser,
    "deepseek-dsml": DsmlParser,
    "gemma4": GemmaParser,
    "qwen-xml": QwenXmlParser,
    "glm": GlmParser,
    "deepseek": DeepSeekParser,
    "hermes": HermesParser,
    "granite": GraniteParser,
    "llama": LlamaParser,
    "plain": TaggedParser,
}

# The first row wins whose strings are all in the template. The architecture does not tell: fine-tunes change format.
_SIGNS = (
    ("harmony-xml", "<|channel|>", "<|constrain|>xml", "rfl:parameter"),
    ("harmony", "<|channel|>"),
    ("deepseek-dsml", "｜DSML｜"),
    ("gemma4", "<|tool_call>call:"),
    ("qwen-xml", "<tool_call>", "<function=", "<parameter="),
    ("glm", "<arg_key>", "<arg_value>"),
    ("deepseek", CALLS_BEGIN),
    ("hermes", "<tool_call>"),
    ("granite", "<|start_of_role|>", "<|tool_call|>"),
    ("llama", "ipython", "<|start_header_id|>"),
    ("llama", "ipython", "<|header_start|>"),
)


def detect_format(template: str) -> str:
    """The name of the format that the source of a chat template writes."""
    return next((name for name, *signs in _SIGNS if all(sign in template for sign in signs)), "plain")


def reply_parser(
    format: str, tools: Tools | None = None, *, prompt: str = "", parallel: bool = True, end_markers: Iterable[str] = ()
) -> ReplyParser:
    """An incremental parser for the reply to `prompt`, of which only the end matters."""
    if not isinstance(format, str) or format not in FORMATS:
        raise InputError(f"format is {format!r}; expected one of {', '.join(FORMATS)}")
    parser = FORMATS[format]
    return parser(tools, in_reasoning=opens_reasoning(format, prompt), parallel=parallel, end_markers=end_markers)


def opens_reasoning(format: str, prompt: str) -> bool:
    """Whether the reply to `prompt` starts inside its reasoning."""
    opening = FORMATS[format].opens_reasoning
    return opening is not None and prompt.rstrip().endswith(opening)


def parse_reply(text: str, format: str = "harmony-xml", tools: Tools | None = None, *, prompt: str = "") -> Reply:
    """Splits generated text, with its control tokens, into content, reasoning and calls of the OpenAI-style `tools`.

    Whatever cannot be read as a call comes back as content. Give the `prompt` if it may have opened the reasoning.
    """
    if not isinstance(text, str):
        raise InputError(f"the reply is of type {type(text).__name__}; expected a string")
    parser = reply_parser(format, tools, prompt=prompt)
    parser.push(text)
    parser.finish()
    return parser.reply
