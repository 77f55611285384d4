"""Tuning, taps and replies under packing, a budget and a draft head at once. As a script, it does them under MPI."""

import pickle
import sys
from pathlib import Path
from unittest import mock

import pymoe
from pymoe.engine import head
from pymoe.generation.drafts.lengths import StepCosts

PLAIN = {"threads": 1, "repack": False, "memory_budget": "off", "draft": "off"}
FEATURES = {"packing": {"repack": True}, "budget": {"memory_budget": "260K"}, "head": {"draft": "head"}}
#: Under a budget only the dense weights are packed, so packing also runs without one.
COMBINATIONS = [(), ("packing", "head"), ("packing", "budget", "head")]
IDS = list(range(30, 44))
TEXT = "Tides rise twice a day, 50 minutes later each time. Who keeps the light? " * 12


def results(model):
    tuned = model.tune(TEXT, budget=0.7, ctx_size=16, chunks=4).schedule
    trace = model.trace(IDS, tuned, max_tokens=2, seed=0)
    reply = model.generate(IDS, 8, expert_layers=tuned, seed=0, ignore_eos=True, logprobs=2)
    found = {"tuned": tuned.key, "routing": trace.experts, "reply": (reply.tokens, reply.logprobs)}
    found |= {"logits": model.logits(IDS), "taps": model.tap(IDS, ["blk.*.out", "blk.1.routed"], tuned)}
    effects = {"packing": model.engine.store.is_packed, "budget": model.expert_reads and model.expert_reads.misses}
    effects["head"] = reply.timings.drafted_tokens
    return found, tuple(name for name in FEATURES if effects[name])


def drafts_of_two(costs, offers, room):
    return 2, [min(len(offer.chances), 2) for offer in offers]


def run(path, names, **options):
    """The results, and the features that took effect."""
    options = PLAIN | options | {key: value for name in names for key, value in FEATURES[name].items()}
    with (
        mock.patch.object(StepCosts, "best_lengths", drafts_of_two),
        mock.patch.object(head, "LEAST_BYTES", 0),
        pymoe.load(path, **options) as model,
    ):
        model.engine.store.wait_until_loaded()
        return results(model)


if __name__ == "__main__":
    found = {names: run(sys.argv[1], names, distributed=True) for names in COMBINATIONS}
    Path(sys.argv[2]).write_bytes(pickle.dumps(found))
