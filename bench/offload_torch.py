"""Compare transformers' `generate` with stock experts and with `pymoe.offload`, on the CPU.

Each variant runs in a process of its own, so that memory and idle threads of one do not touch the next. A variant is
`stock:DTYPE:IMPLEMENTATION` or `offload:DTYPE:EXPERTS`, where EXPERTS is a type or a GGUF file.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from pymoe.sources.paths import DEFAULT_MODEL

VARIANTS = [
    *(f"stock:{dtype}:{kind}" for dtype in ("bfloat16", "float16", "float32") for kind in ("grouped_mm", "eager")),
    "stock:bfloat16:pymoe",
    "offload:bfloat16:Q4_K",
]
QUESTION = "Explain in a few sentences why the sky is blue."


def measure(variant: str, args: argparse.Namespace) -> str:
    # transformers would take kernels.py, beside this script, for the optional package of that name.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).parent.resolve()]
    import torch
    import transformers

    from pymoe import offload

    transformers.logging.disable_progress_bar()
    kind, dtype, experts = variant.split(":", 2)
    if args.threads:
        torch.set_num_threads(args.threads)
    if kind == "offload":
        model = offload.from_pretrained(args.checkpoint, experts, dtype=dtype)
        size = sum(module.nbytes for module in model.modules() if isinstance(module, offload.Experts))
    else:
        loader = transformers.AutoModelForCausalLM
        model = loader.from_pretrained(args.checkpoint, dtype=dtype, experts_implementation=experts)
        size = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.checkpoint)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

    def generate(count: int) -> tuple[float, str]:
        start = time.perf_counter()
        ids = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return time.perf_counter() - start, tokenizer.decode(ids[0, -count:])

    generate(2)
    runs = [generate(args.n_gen) for _ in range(args.repetitions)]
    speeds = [args.n_gen / seconds for seconds, _ in runs]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    spread = f"{median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"
    return f"| {variant} | {spread} | {size / 1e6:,.0f} | {peak / 1e6:,.0f} | {runs[0][1][:80]!r} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--checkpoint", default=DEFAULT_MODEL)
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-n", "--n-gen", type=int, default=64)
    parser.add_argument("-r", "--repetitions", type=int, default=3)
    args = parser.parse_args()
    print("| variant | tokens/s, prompt included | experts, MB | peak resident, MB | text |\n|---|---|---|---|---|")
    for variant in args.variants:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(measure, variant, args).result(), flush=True)


if __name__ == "__main__":
    main()
