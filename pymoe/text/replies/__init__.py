"""Reply parsers: from generated text to reasoning, content and tool calls, in each family's format."""

from pymoe.text.replies.formats import FORMATS, detect_format, parse_reply, reply_parser
from pymoe.text.replies.parser import ReplyParser
from pymoe.text.replies.reply import Delta, Reply, ToolCall

__all__ = ["FORMATS", "Delta", "Reply", "ReplyParser", "ToolCall", "detect_format", "parse_reply", "reply_parser"]
