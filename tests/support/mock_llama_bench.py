"""llama-bench's flags and output, with times by formula: a token at position p takes (1 + p) / speed seconds.

The kind `depth` has -d, `gp` has -gp and prints notes among its rows, and `plain` has neither.
"""

import itertools
import json
import sys

kind, log, *arguments = sys.argv[1:]
if arguments == ["--help"]:
    print(
        "-p, --n-prompt <n>\n-dev, --defer-experts\n" + {"depth": "-d, --n-depth <n>", "gp": "-gp <p,t>"}.get(kind, "")
    )
    sys.exit(0)
with open(log, "a") as file:
    print(json.dumps(arguments), file=file)

pairs = list(zip(arguments[::2], arguments[1::2], strict=True))
known = {
    "-m",
    "-o",
    "-p",
    "-n",
    "-t",
    "-r",
    "-ctk",
    "-ctv",
    "--speed",
    "--note",
    {"depth": "-d", "gp": "-gp"}.get(kind),
}
for flag in dict(pairs).keys() - known:
    sys.exit(f"error: invalid parameter for argument: {flag}\nusage: llama-bench")


def numbers(flag, default=""):
    return [int(number) for number in dict(pairs).get(flag, default).split(",")]


tests = [(n, 0, d) for n in numbers("-p") for d in numbers("-d", "0") if n]
tests += [(0, n, d) for n in numbers("-n") for d in numbers("-d", "0") if n]
tests += [(0, *map(int, reversed(value.split(",")))) for flag, value in pairs if flag == "-gp"]
rows = []
for (prompt, gen, depth), threads, speed in itertools.product(tests, numbers("-t"), numbers("--speed", "1000")):
    seconds = sum(1 + position for position in range(depth, depth + prompt + gen)) / speed
    row = {"n_prompt": prompt, "n_gen": gen, "n_threads": threads, "avg_ts": (prompt + gen) / seconds}
    row |= {"build_commit": "abc", "build_number": 7, "speed": speed, "test_time": len(rows)}
    row |= {f"type_{part}": dict(pairs).get(f"-ct{part}", "f16") for part in "kv"}
    row |= {"n_depth": depth} if kind == "depth" else {"n_prompt": prompt or depth}
    rows.append(json.dumps(row | {"samples_ts": [row["avg_ts"]] * numbers("-r")[0]}, indent=2))
print("[\n" + (",\n==== repacked {all} tensors\n" if kind == "gp" else ",\n").join(rows) + "\n]")
