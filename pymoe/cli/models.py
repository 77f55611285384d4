"""`pymoe models`: what is in the cache."""

import argparse

from pymoe.cli.console import note, print_json
from pymoe.errors import InputError
from pymoe.sources.paths import cached_models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", metavar="NAME", help="delete this model's files; without :TYPE, of every type")
    parser.add_argument("--json", action="store_true", help="print the list, or what remains of it, as JSON")


def run(args: argparse.Namespace) -> None:
    models = cached_models()
    if args.remove is not None:
        named = [
            model
            for model in models
            if args.remove.lower() in (model.name.lower(), model.name.lower().rpartition(":")[0])
        ]
        if not named:
            raise InputError(f"the cache has no model {args.remove!r:.200}; `pymoe models` lists those that it has")
        for model in named:
            model.remove()
            note(f"removed {model.name}")
        models = [model for model in models if model not in named]
    if args.json:
        print_json([{"name": model.name, "path": model.path, "bytes": model.bytes} for model in models])
    elif args.remove is None:
        for model in models:
            print(f"{model.bytes / 1e9:8.2f} GB  {ascii(model.name)[1:-1]}")
