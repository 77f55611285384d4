"""`pymoe serve`: answer OpenAI's and Anthropic's APIs over HTTP until interrupted."""

import argparse
import logging
import os
from importlib.util import find_spec

from pymoe.cli.companions import add_companion_arguments
from pymoe.cli.console import note
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model
from pymoe.cli.replies import add_reply_arguments, chat_template, reply_options
from pymoe.errors import InputError, PymoeError
from pymoe.files.sizes import parse_size
from pymoe.files.text import read_text
from pymoe.loading import load

_NEEDED = ("markdown_it", "prometheus_client", "starlette", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, optional=True, flags=True)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="or 0 for any free one (default: %(default)s)")
    add("-np", "--parallel", type=int, default=8, metavar="N", help="replies under way at once (default: %(default)s)")
    add("--max-queue", type=int, default=256, metavar="N", help="replies that may wait (default: %(default)s)")
    add(
        "--api-key",
        action="append",
        metavar="KEY,...",
        help="keys that clients may send, each with its own prefix cache (default: $PYMOE_API_KEY, or none)",
    )
    add("--api-key-file", action="append", metavar="FILE", help="more keys, one in each line")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API (default: the file's name)")
    add(
        "--cors-origins",
        default="",
        metavar="URL,...",
        help="the sites whose pages may use the server, or * (default: none)",
    )
    add("--webui", "--ui", action=argparse.BooleanOptionalAction, default=True, help="whether to serve the chat page")
    add(
        "-cram",
        "--cache-ram",
        metavar="SIZE",
        help="memory for the prefix cache, as 2G or in MiB (default: a quarter of what the weights leave)",
    )
    add("--embedding-model", metavar="MODEL", help="a second model, for /v1/embeddings")
    add("--reranker-model", metavar="MODEL", help="another, for /v1/rerank")
    add_reply_arguments(parser, has_prompt=False)
    add_companion_arguments(parser, names=True)
    add_running_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if not all(map(find_spec, _NEEDED)):
        raise PymoeError("the server needs: pip install 'pymoe-runtime[serve]'")
    from pymoe.serve.failures import log
    from pymoe.serve.search import Search
    from pymoe.serve.server import RequestLog, Server, listen
    from pymoe.serve.service import Service

    keys = _api_keys(args)
    if args.max_queue < 0:
        raise InputError(f"--max-queue is {args.max_queue}; expected 0 or more")
    cache_ram = None if args.cache_ram is None else parse_size(args.cache_ram, "--cache-ram", least=0, unit=1 << 20)
    source, defaults = chat_template(args), reply_options(args)
    origins = tuple(origin.rstrip("/") for origin in args.cors_origins.replace(",", " ").split())

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would only contend with the kernels'

    with listen(args.host, args.port) as listener:  # first, since a model may take long to fetch
        model = open_model(args, cache_ram=cache_ram, chat_template=source)
        service = Service(model, args.alias or model.path.stem, args.max_queue, defaults, rescale=args.expert_rescale)
        embedder, reranker = (
            None if name is None else (_short_name(name), load(name, threads=model.threads, progress=True, cache_ram=0))
            for name in (args.embedding_model, args.reranker_model)
        )
        server = Server(listener, service, keys, origins, args.webui, Search(service, embedder, reranker))
        log.addHandler(RequestLog())
        log.setLevel(logging.INFO)
        if not server.is_local and not keys:
            note("warning: other machines can reach this server, and it has no --api-key")
        server.run_until_stopped(lambda: note(f"serving {service.name} at {server.url}"))


def _short_name(source: str) -> str:
    """A model's name in the API, which shows no folder of this machine."""
    return os.path.basename(os.path.abspath(source)).removesuffix(".gguf") if os.path.exists(source) else source


def _api_keys(args: argparse.Namespace) -> list[str]:
    """The keys of the flags, or else of the environment. A source that holds none is refused: that is usually a shell
    variable which was not set, and must not open the server to all."""
    sources = [("--api-key", listed.split(",")) for listed in args.api_key or ()]
    if not sources and (listed := os.environ.get("PYMOE_API_KEY")) is not None:
        sources.append(("PYMOE_API_KEY", listed.split(",")))
    for path in args.api_key_file or ():
        sources.append((path, [line for line in read_text(path).split("\n") if not line.lstrip().startswith("#")]))
    keys = []
    for name, entries in sources:
        found = [key for key in map(str.strip, entries) if key]
        if not found or not all("!" <= character <= "~" for key in found for character in key):
            raise InputError(
                f"{name}: an API key is empty or has spaces or special characters; expected printable ASCII"
            )
        keys += found
    return keys
