"""`pymoe perplexity`: how well a model predicts a text, and how far it strays from another routing or file."""

import argparse
from typing import Any

from pymoe.cli.console import add_text_arguments, print_json, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, open_model, routing_of
from pymoe.loading import load
from pymoe.quality.perplexity import Quality


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, flags=True)
    add_text_arguments(parser, "the text")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    parser.add_argument("--chunks", type=int, default=-1, metavar="N", help="the most chunks to use (default: all)")
    parser.add_argument("--against", metavar="MODEL", help="measure KL divergence and top-1 agreement from this model")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_running_arguments(parser, skip=("-c",))


def run(args: argparse.Namespace) -> None:
    text, most = text_argument(args), None if args.chunks == -1 else args.chunks
    with open_model(args, ctx_size=None) as model:
        other = None if args.against is None else load(args.against, threads=args.threads, draft="off", progress=True)
        quality = model.perplexity(text, against=other, ctx_size=args.ctx_size, chunks=most, progress=True)
        routing = routing_of(model)
    if args.json:
        settings = {"ctx_size": args.ctx_size, "schedule": model.schedule, "expert_rescale": model.schedule.rescale}
        print_json(_fields(quality) | {"chunks": quality.chunks} | settings)
    else:
        _print_lines(quality, "other model" if other else "file's routing", routing)


def _fields(ours: Quality) -> dict[str, Any]:
    fields = {"perplexity": ours.perplexity.value, "stderr": ours.perplexity.stderr, "scored_tokens": ours.tokens}
    if ours.reference:
        fields |= {
            "base_perplexity": ours.reference.perplexity.value,
            "kl_divergence": ours.kl_divergence.value,
            "kl_divergence_stderr": ours.kl_divergence.stderr,
            "top1_agreement": ours.top1_agreement.value,
            "top1_agreement_stderr": ours.top1_agreement.stderr,
            "mean_experts": ours.mean_experts,
        }
    return fields


def _print_lines(ours: Quality, other: str, routing: str) -> None:
    print(f"perplexity       {ours.perplexity.value:.4f} +/- {ours.perplexity.stderr:.4f}")
    if base := ours.reference:
        print(f"  {other:15}{base.perplexity.value:.4f} +/- {base.perplexity.stderr:.4f}")
        print(f"KL divergence    {ours.kl_divergence.value:.4f} +/- {ours.kl_divergence.stderr:.4f}")
        print(f"top-1 agreement  {ours.top1_agreement.value:.2%} +/- {ours.top1_agreement.stderr:.2%}")
        print(f"mean experts     {ours.mean_experts:.2f}, against {base.mean_experts:.2f}")
        print(f"schedule         {routing}")
    print(f"scored           {ours.tokens:,} tokens in {ours.chunks} chunk{'s' * (ours.chunks > 1)}")
