"""`pymoe tokenize`: print the token ids of a text."""

import argparse

from pymoe.cli.console import add_text_arguments, print_json, text_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model, or a GGUF file that holds only a vocabulary")
    add_text_arguments(parser, "the text")
    parser.add_argument("--no-bos", action="store_true", help="never put a BOS token in front")
    parser.add_argument("--no-parse-special", action="store_true", help="read control tokens as ordinary text")
    parser.add_argument("--json", action="store_true", help="print a JSON list, as is done anyway")


def run(args: argparse.Namespace) -> None:
    from pymoe.sources.vocabulary import load_tokenizer

    text = text_argument(args)
    tokenizer = load_tokenizer(args.model, progress=True)
    print_json(tokenizer.encode(text, add_special=not args.no_bos, parse_special=not args.no_parse_special))
