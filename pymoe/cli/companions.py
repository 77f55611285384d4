"""The flags for what goes with a model: LoRA adapters, the vision encoder, and images."""

import argparse
import os
from pathlib import Path
from typing import Any

from pymoe.errors import InputError


def add_companion_arguments(parser: argparse.ArgumentParser, sees: bool = True, names: bool = False) -> None:
    """With `names`, several adapters may be loaded, for requests to choose from."""
    add = parser.add_argument_group("adapters and images" if sees else "adapters").add_argument
    what = "a LoRA adapter: a PEFT folder, a GGUF file or a Hub id"
    what += "; repeat it as NAME=ADAPTER for several, which requests then name" * names
    add("--lora", action="append", metavar="ADAPTER", help=what)
    parser.set_defaults(names_adapters=names)
    if sees:
        add("-mm", "--mmproj", metavar="FILE", help="the vision encoder (default: the checkpoint's or repository's)")
        add("--no-mmproj", dest="mmproj", action="store_const", const=False, help="look for no vision encoder")
        add("--image-max-tokens", type=int, metavar="N", help="scale each image to at most N tokens")


def add_image_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", action="append", metavar="FILE", help="an image to put before the text; repeatable")


def adapters(args: argparse.Namespace) -> str | dict[str, str] | None:
    """The `lora` of `load`."""
    given: list[str] = getattr(args, "lora", None) or []
    is_named = [args.names_adapters and "=" in each and not os.path.exists(each) for each in given]
    if len(given) < 2 and not any(is_named):
        return given[0] if given else None
    named = dict(each.split("=", 1) for each in given) if all(is_named) else {}
    if len(named) != len(given):
        expected = "each as NAME=ADAPTER, with a name of its own" if args.names_adapters else "one"
        raise InputError(f"--lora is given {len(given)} times; expected {expected}")
    return named


def question(text: str, images: list[str] | None) -> dict[str, Any]:
    """A user's message, with those files' images before its text."""
    parts = [{"type": "image", "image": Path(name)} for name in images or ()]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}
