"""Text in place of content that the model cannot take.

A client keeps whatever a tool returned in its history, so refusing it would refuse every later request too.
"""

from typing import Any

from pymoe.errors import InputError
from pymoe.serve.answer import Json

#: Anthropic's words. They make Claude Code drop the picture and ask again, and not send it with every later request.
_NO_IMAGE = "Could not process image: "


def note(kind: Any) -> str:
    return f"[Content of the type {kind!s:.40} is left out here, because this model reads only text.]"


def readable(content: Any, is_question: bool = False) -> Any:
    """Content in which every part is text: its own if it has any, and else a note.

    In the user's own question such a part is refused instead. Malformed content is left for the template to refuse.
    """
    if not isinstance(content, list):
        return content
    parts = [_text_part(part) if isinstance(part, dict) else part for part in content]
    for at in (at for at, part in enumerate(parts) if part is None and content[at] is not None):
        if is_question:
            kind = content[at].get("type")
            opening = _NO_IMAGE if kind == "image" else ""
            raise InputError(f"{opening}the message holds content of the type {kind!r:.40}; expected text")
        parts[at] = {"text": note(content[at].get("type"))}
    return parts


def _text_part(part: Json) -> Json | None:
    """A part of a message as a text part, or None if it holds no text."""
    match part:
        case {"text": _} | {"refusal": _} | {"type": "text" | "input_text" | "output_text"}:
            return part
        case {"type": "compaction", "content": str(summary)}:
            return {"text": summary}
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return _joined(part.get("title"), part.get("context"), body)
        case {"type": "search_result", "content": body}:
            return _joined(part.get("title"), part.get("source"), body)
    return None


def _joined(*pieces: Any) -> Json:
    parts = (part for piece in pieces for part in (readable(piece) if isinstance(piece, list) else [{"text": piece}]))
    return {"text": "\n".join(str(part["text"]) for part in parts if isinstance(part, dict) and part.get("text"))}
