"""What reuse, batches and scoring save in the library, each against its baseline in the same run.

python -m bench.library granite-Q4_K_M.gguf
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pymoe
from bench.serve import COMPLETIONS, STREAMS, serving
from pymoe.quality.calibration import built_in_text
from pymoe.system import cpu_name, default_threads

PROMPTS, PROMPT_TOKENS, REPLY_TOKENS = 20, 24, 48


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    model = pymoe.load(args.model, threads=args.threads, parallel=STREAMS)
    text, ratios = model.tokenize(built_in_text()), defaultdict(list)
    with serving(args) as server, ThreadPoolExecutor(PROMPTS) as clients:
        for round in range(args.rounds):
            ids = text[round * 1300 :]  # no round finds another's prompts in the cache
            messages = [{"role": "system", "content": model.detokenize(ids[:1200])}, {"role": "user", "content": "Hi"}]
            first = seconds(model.chat, messages, max_tokens=8, ignore_eos=True)
            messages += [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": "What is it about?"}]
            ratios["a second turn / the first"].append(seconds(model.chat, messages, None, 8, ignore_eos=True) / first)

            context, endings = ids[1:501], [ids[600 + 9 * number :][:4] for number in range(4)]
            once = seconds(model.session().eval, context)
            ratios["scoring four endings / one pass"].append(seconds(model.score, context, endings) / once)

            prompts = [ids[2 + PROMPT_TOKENS * number :][:PROMPT_TOKENS] for number in range(PROMPTS)]
            options = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "seed": 1}
            bodies = [{"prompt": prompt} | options for prompt in prompts]
            served = seconds(lambda bodies: list(clients.map(server.ask, [COMPLETIONS] * PROMPTS, bodies)), bodies)
            ratios["generate_many / the server"].append(seconds(model.generate_many, prompts, **options) / served)
    print(f"Ratios of times on {cpu_name()}, {args.threads} threads")
    print(json.dumps({name: f"{statistics.median(values):.2f}" for name, values in ratios.items()}, indent=1))


if __name__ == "__main__":
    main()
