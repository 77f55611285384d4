"""`pymoe perplexity`: how well a model predicts a text, and what another routing changes."""

import argparse
from typing import Any

from pymoe.cli.console import add_text_arguments, print_json, progress_bar, text_argument
from pymoe.cli.options import add_model_argument, add_running_arguments, hint_at_rescaling, open_model
from pymoe.search.quality import Quality, measure, text_chunks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_text_arguments(parser, "the text")
    parser.add_argument("-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens in a chunk (default: 512)")
    parser.add_argument("--chunks", type=int, default=-1, metavar="N", help="the most chunks to use (default: all)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_running_arguments(parser, skip=("-c",))


def run(args: argparse.Namespace) -> None:
    text = text_argument(args)
    with open_model(args, hint=False, ctx_size=None) as model:
        engine = model._engine()
        chunks = text_chunks(engine.tokenizer, text, args.ctx_size, None if args.chunks == -1 else args.chunks)
        hint_at_rescaling(model)
        schedules = list(dict.fromkeys([engine.file_schedule, model.schedule]))
        with progress_bar("perplexity", len(chunks), "chunk") as advance:
            qualities = measure(engine.runner, chunks, schedules, advance)
    if args.json:
        print_json(_fields(qualities) | {"chunks": len(chunks), "ctx_size": args.ctx_size, "schedule": model.schedule})
    else:
        _print_lines(qualities, len(chunks))


def _fields(qualities: list[Quality]) -> dict[str, Any]:
    ours = qualities[-1]
    fields = {"perplexity": ours.perplexity.value, "stderr": ours.perplexity.stderr, "scored_tokens": ours.tokens}
    if len(qualities) > 1:
        fields |= {
            "base_perplexity": qualities[0].perplexity.value,
            "kl_divergence": ours.kl_divergence.value,
            "kl_divergence_stderr": ours.kl_divergence.stderr,
            "top1_agreement": ours.top1_agreement.value,
            "top1_agreement_stderr": ours.top1_agreement.stderr,
            "mean_experts": ours.mean_experts,
        }
    return fields


def _print_lines(qualities: list[Quality], chunks: int) -> None:
    base, ours = qualities[0], qualities[-1]
    print(f"perplexity       {ours.perplexity.value:.4f} +/- {ours.perplexity.stderr:.4f}")
    if ours is not base:
        print(f"  file's routing {base.perplexity.value:.4f} +/- {base.perplexity.stderr:.4f}")
        print(f"KL divergence    {ours.kl_divergence.value:.4f} +/- {ours.kl_divergence.stderr:.4f}")
        print(f"top-1 agreement  {ours.top1_agreement.value:.2%} +/- {ours.top1_agreement.stderr:.2%}")
        print(f"mean experts     {ours.mean_experts:.2f}, against the file's {base.mean_experts:.2f}")
    print(f"scored           {ours.tokens:,} tokens in {chunks} chunk{'s' * (chunks > 1)}")
