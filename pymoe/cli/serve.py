"""`pymoe serve`: answer OpenAI's and Anthropic's APIs over HTTP until interrupted."""

import argparse
import logging
import os
from importlib.util import find_spec

from pymoe.cli.console import note
from pymoe.cli.options import add_model_argument, add_running_arguments, hint_at_rescaling, open_model
from pymoe.cli.replies import add_reply_arguments, chat_template, reply_options
from pymoe.errors import InputError, PymoeError

_NEEDED = ("markdown_it", "prometheus_client", "pydantic", "starlette", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True, flags=True)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="or 0 for any free one (default: %(default)s)")
    add("-np", "--parallel", type=int, default=8, metavar="N", help="replies under way at once (default: %(default)s)")
    add("--max-queue", type=int, default=256, metavar="N", help="replies that may wait (default: %(default)s)")
    add("--api-key", metavar="KEY", help="the key that clients must send (default: $PYMOE_API_KEY, or none)")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: the file's name)")
    add(
        "--cors-origins",
        default="",
        metavar="URL,...",
        help="the sites whose pages may use the server, or * (default: none)",
    )
    add(
        "-cram",
        "--cache-ram",
        type=int,
        metavar="MIB",
        help="memory for earlier prompts and replies (default: a quarter of what the weights leave)",
    )
    add_reply_arguments(parser, has_prompt=False)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not all(map(find_spec, _NEEDED)):
        raise PymoeError("the server needs: pip install 'pymoe-runtime[serve]'")
    from pymoe.serve.failures import log
    from pymoe.serve.server import RequestLog, Server, listen
    from pymoe.serve.service import Service

    api_key = os.environ.get("PYMOE_API_KEY") if args.api_key is None else args.api_key
    # An empty key is usually a shell variable that was not set, and must not open the server to all.
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise InputError("the API key is empty or has spaces or special characters; expected printable ASCII")
    for flag, value in (("--max-queue", args.max_queue), ("--cache-ram", args.cache_ram or 0)):
        if value < 0:
            raise InputError(f"{flag} is {value}; expected 0 or more")
    source, defaults = chat_template(args), reply_options(args)
    origins = tuple(origin.rstrip("/") for origin in args.cors_origins.replace(",", " ").split())

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would only contend with the kernels'

    with listen(args.host, args.port) as listener:  # first, since a model may take long to fetch
        cache_ram = None if args.cache_ram is None else args.cache_ram << 20
        model = open_model(args, hint=False, parallel=args.parallel, cache_ram=cache_ram, chat_template=source)
        service = Service(model, args.alias or model.path.stem, args.max_queue, defaults)
        server = Server(listener, service, api_key, origins)
        log.addHandler(RequestLog())
        log.setLevel(logging.INFO)
        hint_at_rescaling(model)
        if not server.is_local and api_key is None:
            note("warning: other machines can reach this server, and it has no --api-key")
        server.run_until_stopped(lambda: note(f"serving {service.name} at {server.url}"))
