"""A checkpoint's chat templates, and the tokens that end its replies."""

import re
from pathlib import Path
from typing import Any

from pymoe.checkpoints.settings import read_json, read_text

TEMPLATE_KEY = "tokenizer.chat_template"
#: A template that only names another file.
INCLUDE = re.compile(r"""\s*\{%[-+]?\s*include\s+["'](?P<name>[^"'/\\]+)["']\s*[-+]?%\}\s*""")


def template_keys(folder: Path) -> dict[str, Any]:
    """The templates as GGUF metadata. As in transformers, a file wins over an entry of tokenizer_config.json."""
    given = read_json(folder / "tokenizer_config.json", required=False).get("chat_template")
    given = given or read_json(folder / "chat_template.json", required=False).get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    texts = {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    for name, path in (files | {"default": folder / "chat_template.jinja"}).items():
        if path.exists() and (text := read_text(path)).strip():
            texts[name] = text
    named = {
        re.sub(r"\W", "_", name, flags=re.ASCII): whole
        for name, text in texts.items()
        if isinstance(text, str) and (whole := _included(text, folder))
    }
    keys: dict[str, Any] = {TEMPLATE_KEY: named.pop("default")} if "default" in named else {}
    keys |= {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})


def stop_ids(folder: Path, size: int) -> list[int]:
    """Every `eos_token_id` that the checkpoint lists, for a vocabulary of that size."""
    generation, config = read_json(folder / "generation_config.json", required=False), read_json(folder / "config.json")
    places = (place for place in (generation, config.get("text_config"), config) if isinstance(place, dict))
    return list(dict.fromkeys(token for place in places for token in token_ids(place.get("eos_token_id"), size)))


def token_ids(value: Any, size: int) -> list[int]:
    """The ids in a setting that holds one, a list or none. The model cannot produce those beyond `size`."""
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is int and 0 <= each < size]


def _included(template: str, folder: Path) -> str:
    """The template, or the text of the file that it stands for. Without that file there is no template."""
    if not (match := INCLUDE.fullmatch(template)):
        return template
    path = folder / match["name"]
    return read_text(path) if path.suffix == ".jinja" and path.is_file() else ""
