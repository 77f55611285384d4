"""How much of the cost of quantising is routing: the KL divergence from a reference, with its experts replayed.

    python -m bench.quantised_routing granite-Q4_K_M.gguf granite-bf16.gguf -f wiki.test.raw

As in `pymoe perplexity`, the text's first chunks are taken, and the second half of each is scored.
"""

import argparse
from collections import defaultdict

import numpy as np

import pymoe
from pymoe.files.text import read_text
from pymoe.quality.perplexity import Estimate, text_chunks


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    """Of the scored positions."""
    rows = logits[len(logits) // 2 : -1]
    rows = rows - rows.max(axis=1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("reference", help="the same model at full precision")
    parser.add_argument("-f", "--file", required=True)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("-c", "--ctx-size", type=int, default=512, help="tokens in a chunk")
    parser.add_argument("-t", "--threads", type=int)
    args = parser.parse_args()
    model, reference = (pymoe.load(path, threads=args.threads) for path in (args.model, args.reference))
    divergences, agreements = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for ids in text_chunks(reference.tokenizer, read_text(args.file), args.ctx_size, args.chunks):
        trace, wanted = reference.trace(ids), log_probabilities(reference.logits(ids))
        for name, replay in ("Its own", None), ("The reference's, replayed", trace):
            found = log_probabilities(model.logits(ids, replay=replay))
            divergences[name] += (np.exp(wanted) * (wanted - found)).sum(axis=1).tolist()
            agreements[name] += (wanted.argmax(axis=1) == found.argmax(axis=1)).tolist()
    print("| Experts | KL divergence | Same favourite token |\n|---|---|---|")
    for name, samples in divergences.items():
        divergence = Estimate.of(samples)
        print(f"| {name} | {divergence.value:.4f} ± {divergence.stderr:.4f} | {np.mean(agreements[name]):.1%} |")


if __name__ == "__main__":
    main()
