"""Text in place of content that the model cannot take.

A client keeps whatever a tool returned in its history, so refusing it would refuse every later request too.
"""

from typing import TYPE_CHECKING, Any

from pymoe.chat.messages import image_of, is_image
from pymoe.errors import InputError

if TYPE_CHECKING:
    from pymoe.vision.sight import Sight

Json = dict[str, Any]

#: Anthropic's words. They make Claude Code drop the picture and ask again, and not send it with every later request.
_NO_IMAGE = "Could not process image: "


def note(kind: Any) -> str:
    return f"[Content of the type {kind!s:.40} is left out here, because this model reads only text.]"


def readable(content: Any, is_question: bool = False) -> Any:
    """Content in which every part is text: its own if it has any, and else a note.

    In the user's own question such a part is refused instead. An image stays one, with its note as `text` for
    `with_usable_images`. Malformed content is left for the template to refuse.
    """
    if not isinstance(content, list):
        return content
    parts = [_text_part(part) if isinstance(part, dict) else part for part in content]
    for at in (at for at, part in enumerate(parts) if part is None and content[at] is not None):
        kind, image = content[at].get("type"), _image_part(content[at])
        if is_question and not image:
            raise InputError(f"the message holds content of the type {kind!r:.40}; expected text")
        parts[at] = image | ({} if is_question else {"text": note(kind)})
    return parts


def with_usable_images(messages: Any, sight: "Sight | None") -> Any:
    """Messages in which each image that cannot be shown has become its note. One that has no note is refused."""

    def usable(part: Json, where: str) -> Json:
        try:
            if not sight:
                raise InputError(f"{where} is an image, and this model reads only text")
            sight.read(image_of(part), where)
            return part
        except InputError as error:
            if "text" not in part:
                raise InputError(f"{_NO_IMAGE}{error}") from None
            return {"text": f"[An image is left out here: {error}]" if sight else part["text"]}

    def checked(index: int, message: Any) -> Any:
        if not isinstance(message, dict) or not isinstance(content := message.get("content"), list):
            return message
        places = (f"messages[{index}].content[{at}]" for at in range(len(content)))
        parts = [usable(part, where) if is_image(part) else part for part, where in zip(content, places, strict=True)]
        return message | {"content": parts}

    return [checked(*each) for each in enumerate(messages)]


def _image_part(part: Json) -> Json:
    """An image of any protocol, as Chat Completions has one. Empty for other parts."""
    match part:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:image/*;base64,{data}"}
        case {"type": "image" | "input_image" | "image_url"}:
            return {"type": "image_url", "image_url": part.get("image_url") or part.get("source")}
    return {}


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
