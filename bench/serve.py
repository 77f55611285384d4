"""The server's speed and its behaviour under load, measured from outside. Exits with 1 if a target is missed.

python bench/serve.py speed MODEL [--peer "llama-batched-bench [FLAGS]"]...
python bench/serve.py load MODEL
"""

import argparse
import http.client
import json
import random
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

PYMOE = [sys.executable, "-m", "pymoe"]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STREAMS, PROMPT_TOKENS = 8, 16
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
#: What a finished answer holds, whole and streamed.
ENDINGS = {RESPONSES: (b'"output_tokens"', b'"output_tokens"'), MESSAGES: (b'"stop_reason":"', b"message_stop")}
WORDS = "the tide turns at noon and each boat waits for wind from a cold northern sea".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cork"]}}, "required": ["port"]}
#: Memory counts as flat if the last quarter's median passes the second quarter's by no more than this.
FLAT_GROWTH = 1.05

Json = dict[str, Any]


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid = port, pid

    @contextmanager
    def send(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body).encode() if body else None)
            yield connection

    def ask(self, path: str, body: Json | None = None) -> tuple[int, bytes]:
        with self.send(path, body) as connection, connection.getresponse() as response:
            return response.status, response.read()

    def busy_slots(self) -> int:
        gauges = re.findall(rb"^pymoe_requests_\w+ (\S+)", self.ask("/metrics")[1], re.MULTILINE)
        running, waiting = map(float, gauges)
        return int(running + waiting)

    def resident_megabytes(self) -> float:
        return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024


@contextmanager
def serving(args: argparse.Namespace) -> Iterator[Server]:
    command = [*PYMOE, "serve", args.model, "--port", "0", "-t", str(args.threads), "--parallel", str(STREAMS)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            line = process.stderr.readline()
            if not (port := re.fullmatch(r"serving .*:(\d+)\n", line)):
                sys.exit(line)
            yield Server(int(port[1]), process.pid)
        finally:
            process.terminate()
            sys.stderr.writelines(line for line in process.stderr if not line.startswith(("GET ", "POST ")))


def stream_speed(server: Server, streams: int, tokens: int, seed: int) -> float:
    """Tokens a second after each stream's first, from the earliest first token to the latest end."""

    def stream(number: int) -> tuple[float, float]:
        prompt = random.Random(number).choices(range(10, 300), k=PROMPT_TOKENS)
        body = {"prompt": prompt, "max_tokens": tokens + 1, "seed": number, "ignore_eos": True, "stream": True}
        with server.send(COMPLETIONS, body) as connection, connection.getresponse() as response:
            text, start = response.readline(), time.perf_counter()
            text, end = text + response.read(), time.perf_counter()
        assert json.loads(text.split(b"data: ")[-2])["timings"]["predicted_n"] == tokens + 1
        return start, end

    with ThreadPoolExecutor(streams) as threads:
        starts, ends = zip(*threads.map(stream, range(seed * streams, (seed + 1) * streams)), strict=True)
    return streams * tokens / (max(ends) - min(starts))


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def speed(args: argparse.Namespace) -> list[bool]:
    bench, one, many = "pymoe bench", "server, 1 stream", f"server, {STREAMS} streams"
    rates: defaultdict[str, list[float]] = defaultdict(list)
    with serving(args) as server:
        stream_speed(server, STREAMS, 4, args.repetitions)
        for seed in range(args.repetitions):  # in turns, so that a drift of the machine meets all alike
            flags = "-p", 0, "-n", args.tokens, "-d", PROMPT_TOKENS, "-r", 1, "-t", args.threads, "-o", "json"
            rates[bench].append(json.loads(output_of(*PYMOE, "bench", args.model, *flags))[0]["avg_ts"])
            rates[one].append(stream_speed(server, 1, args.tokens, 1000 + seed))
            rates[many].append(stream_speed(server, STREAMS, args.tokens, seed))
            for peer in args.peer:
                shape = "-npp", PROMPT_TOKENS, "-ntg", args.tokens, "-npl", STREAMS, "-c", STREAMS * (args.tokens + 256)
                given = "-m", args.model, "-t", args.threads, "-tb", args.threads, "--output-format", "jsonl"
                text = output_of(*shlex.split(peer), *shape, *given)
                rates[peer].append(float(re.findall(r'"speed_tg": *([\d.]+)', text)[0]))
    median = {name: statistics.median(values) for name, values in rates.items()}
    for name, values in rates.items():
        print(f"{median[name]:7.1f} tokens/s ({min(values):.1f} to {max(values):.1f})  {name}")
    targets = [(one, bench, 0.95), (many, one, 2), *((many, peer, 1.3) for peer in args.peer)]
    return [
        verdict(
            f"{ours} / {base}: {median[ours] / median[base]:.2f}, target {least}", median[ours] >= least * median[base]
        )
        for ours, base, least in targets
    ]


def mixed_request(number: int) -> tuple[str, Json, int]:
    """A path, a body and the status that it should get."""
    choose = random.Random(number)
    text = " ".join(choose.choices(WORDS, k=choose.choice([3, 10, 30, 100])))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    inputs: dict[str, Json] = {
        CHAT: {"messages": messages},
        COMPLETIONS: {"prompt": text},
        RESPONSES: {"input": text},
        MESSAGES: {"messages": messages[1:]},
    }
    body = {
        "max_tokens": choose.randint(1, 24),
        "stream": choose.random() < 0.5,
        "expert_layers": choose.choice([None, None, 0]),
        "seed": number,
    }
    kinds: list[tuple[str, Json, int]] = [
        (CHAT, {}, 200),
        (CHAT, {"stop": ["e"], "n": 2}, 200),
        (CHAT, {"logprobs": True, "top_logprobs": 3}, 200),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, 200),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]}, 200),
        (COMPLETIONS, {}, 200),
        (COMPLETIONS, {"echo": True, "logprobs": 1}, 200),
        (COMPLETIONS, {"expert_layers": "1-0:3"}, 400),
        (RESPONSES, {}, 200),
        (MESSAGES, {"tools": [{"name": "tide", "input_schema": SCHEMA}]}, 200),
    ]
    path, fields, status = choose.choice(kinds)
    return path, inputs[path] | body | fields, status


def load(args: argparse.Namespace) -> list[bool]:
    probe = {"prompt": " ".join(WORDS), "temperature": 0, "max_tokens": 16, "logprobs": 0}
    memory: list[float] = []

    def greedy() -> Json:
        return json.loads(server.ask(COMPLETIONS, probe)[1])["choices"]

    def request(number: int) -> str:
        memory.append(server.resident_megabytes())
        path, body, expected = mixed_request(number)
        if number % 10 == 0:
            endless = body | {"max_tokens": -1, "ignore_eos": True}
            with server.send(path, endless) as connection:
                if body["stream"]:
                    with connection.getresponse() as response:
                        response.readline()
                else:
                    time.sleep(random.Random(number).random() / 2)
            return "dropped"
        if number % 20 == 1:
            return "as alone" if greedy() == alone else "unlike the reply alone"
        status, text = server.ask(path, body)
        ends = b'"finish_reason":"' in text and (not body["stream"] or text.endswith(b"data: [DONE]\n\n"))
        ends = ENDINGS[path][body["stream"]] in text if path in ENDINGS else ends
        is_whole = status != 200 or (ends and b'{"error":' not in text)
        return f"status {status}" if status == expected and is_whole else f"wrong, with status {status}"

    with serving(args) as server:
        alone = greedy()
        with ThreadPoolExecutor(args.clients) as threads:
            outcomes = Counter(threads.map(request, range(args.requests)))
        greedy()  # takes some steps, in which the last dropped replies end
        stuck = server.busy_slots()
    quarters = [statistics.median(memory[len(memory) * n // 4 : len(memory) * (n + 1) // 4]) for n in range(4)]
    return [
        verdict(f"outcomes: {dict(outcomes)}", outcomes.keys() <= {"dropped", "as alone", "status 200", "status 400"}),
        verdict(f"slots still busy: {stuck}", not stuck),
        verdict(f"resident MB by quarter: {[round(q) for q in quarters]}", quarters[3] <= FLAT_GROWTH * quarters[1]),
    ]


def verdict(finding: str, passes: bool) -> bool:
    print("ok    " if passes else "MISSED", finding)
    return passes


def main() -> None:
    from pymoe.system import cpu_name, default_threads

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=("speed", "load"))
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-n", "--tokens", type=int, default=128, help="speed: tokens in each stream")
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="speed: rounds, of which the median counts")
    parser.add_argument("--peer", action="append", default=[], help="speed: llama-batched-bench, with any flags")
    parser.add_argument("--requests", type=int, default=1000, help="load: how many")
    parser.add_argument("--clients", type=int, default=32, help="load: how many at once")
    args = parser.parse_args()
    print(f"{Path(args.model).name}, {cpu_name()}, {args.threads} threads")
    sys.exit(0 if all((speed if args.test == "speed" else load)(args)) else 1)


if __name__ == "__main__":
    main()
