"""How much sooner a restarted server answers a long prompt that it has stored in `--cache-dir`.

    python -m bench.restart granite.gguf -f wiki.test.raw

Each time runs from the request to the end of a short greedy reply. The files are read from the system's page cache.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

import pymoe
from pymoe.files.text import read_text
from pymoe.system import cpu_name, default_threads

TARGET = 20


def answer(args: argparse.Namespace, folder: str, prompt: list[int]) -> tuple[float, dict[str, Any]]:
    """The seconds and the response of a new server's first request."""
    flags = ["--host", "127.0.0.1", "--port", "0", "-t", str(args.threads), "--cache-dir", folder]
    command = [sys.executable, "-m", "pymoe", "serve", args.model, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            said = ""
            while not (url := re.search(r"http://127\S+", said)):
                said += server.stderr.readline() or sys.exit(said)
            body = {"prompt": prompt, "max_tokens": args.tokens, "temperature": 0, "ignore_eos": True, "logprobs": 1}
            with httpx.Client(base_url=url[0], timeout=None, trust_env=False) as client:
                start = time.perf_counter()
                response = client.post("/v1/completions", json=body).raise_for_status().json()
                return time.perf_counter() - start, response
        finally:
            server.terminate()
            server.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-f", "--file", required=True, help="a text, whose beginning is the prompt")
    parser.add_argument("-p", "--prompt-tokens", type=int, default=8000)
    parser.add_argument("-n", "--tokens", type=int, default=8, help="in the reply")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    args = parser.parse_args()
    prompt = pymoe.load_tokenizer(args.model).encode(read_text(args.file), enough=args.prompt_tokens)
    prompt = prompt[: args.prompt_tokens]
    with tempfile.TemporaryDirectory() as folder:
        (first, reply), (again, same) = (answer(args, folder, prompt) for _ in range(2))
        size = sum(path.stat().st_size for path in Path(folder).rglob("*"))
    assert reply["choices"] == same["choices"], "the replies differ"
    print(f"{Path(args.model).name}, {cpu_name()}, {args.threads} threads; {size / 1e6:.0f} MB on the disk")
    print(f"{len(prompt)} tokens: {first:.2f} s, then {again:.2f} s with {same['timings']['cache_n']} of them restored")
    print("ok    " if first / again >= TARGET else "MISSED", f"{first / again:.0f} times sooner, with the same reply")
    sys.exit(first / again < TARGET)


if __name__ == "__main__":
    main()
