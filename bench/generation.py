"""Generating real text, with drafts and without, alternating with peers that have their own drafts on.

    python -m bench.generation granite.gguf --peer "llama.cpp=llama-server --spec-type ngram-mod"

Replies are greedy. Every round gets fresh servers, since their drafters remember earlier replies.
"""

import argparse
import inspect
import json
import shlex
import socket
import statistics
import subprocess
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx

import pymoe
from pymoe.benchmark.tables import markdown
from pymoe.quality.calibration import built_in_text
from pymoe.system import cpu_name, default_threads

_CODE = inspect.getsource(textwrap.dedent) + inspect.getsource(textwrap.indent)
_TOWNS = ["Oban", "Ayr", "Wick", "Troon", "Largs", "Nairn"]
_RECORDS = [{"town": town, "berths": 17 * n + 40, "open": n % 2 == 0, "tide": "low"} for n, town in enumerate(_TOWNS)]
TASKS = {
    "Editing code": f"Rename `text` to `source` in this code. Reply with the whole code.\n\n```python\n{_CODE}```",
    "Editing JSON": f'Set every "tide" to "high". Reply with the whole JSON.\n\n{json.dumps(_RECORDS, indent=2)}',
    "Summarising": f"Summarise this text.\n\n{built_in_text()[:2000]}",
    "Chatting": "Tell me about the history of Lisbon.",
}


@contextmanager
def serving(command: str, args: argparse.Namespace) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = map(str, ["-m", args.model, "-t", args.threads, "-c", 4096, "--host", "127.0.0.1", "--port", port])
    server = subprocess.Popen([*shlex.split(command), *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
    finally:
        server.kill()
        server.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND", help="a llama-server and flags")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-n", "--tokens", type=int, default=256)
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    model, speeds = pymoe.load(args.model, threads=args.threads), defaultdict(list)
    prompts = {task: model.apply_template([{"role": "user", "content": text}]) for task, text in TASKS.items()}
    peers = dict(peer.split("=", 1) for peer in args.peer)
    for round in range(args.rounds):
        for task, ids in prompts.items():
            modes = ("off", "auto")[:: -1 if round % 2 else 1]
            replies = {mode: model.generate(ids, args.tokens, temperature=0, draft=mode) for mode in modes}
            assert replies["off"] == replies["auto"]
            for mode, reply in replies.items():
                speeds[task, mode].append(reply.timings.decode_per_second)
        for name, command in peers.items():
            with serving(command, args) as client:
                for task, ids in prompts.items():
                    answer = client.post(
                        "/completion", json={"prompt": ids, "n_predict": args.tokens, "temperature": 0}
                    )
                    if timings := answer.json().get("timings"):
                        speeds[task, name].append(timings["predicted_per_second"])
                    else:
                        print(f"{name} failed at {task}: {answer.text:.200}", file=sys.stderr)
    body = []
    for task in TASKS:
        plain, ours, *theirs = (statistics.median(speeds[task, engine] or [0]) for engine in ("off", "auto", *peers))
        ratios = [f"{ours / plain:.2f}", f"{ours / max(theirs):.2f}" if any(theirs) else ""]
        body.append([task, *(f"{speed:.1f}" if speed else "failed" for speed in (ours, plain, *theirs)), *ratios])
    print(markdown(["Task", "pymoe", "No drafts", *peers, "Over no drafts", "Over the faster peer"], body))
    print(f"\nMedian tokens a second on {cpu_name()}, {args.threads} threads.")


if __name__ == "__main__":
    main()
