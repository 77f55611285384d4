"""LoRA on every matrix of every model: against merged weights, and in a batch of mixed adapters."""

import numpy as np
from adapters import random_factors, write_adapter, write_merged
from golden_models import distance
from test_settings import act_large, drafting
from uses import GREEDY, facts


def test_an_adapter_gives_what_merged_weights_do(subject, tmp_path):
    """Both follow the merged model's routing, since a near tie may fall either way."""
    path, ids = subject.converted("F32"), subject.ids[:14]
    factors = random_factors(path)
    merged = subject.load(write_merged(tmp_path / "merged.gguf", path, factors))
    adapted = subject.load(path, lora=write_adapter(tmp_path / "lora.gguf", path, factors), threads=2)
    replay = merged.trace(ids) if merged.expert_limits else None
    wanted = merged.logits(ids, replay=replay)
    assert distance(adapted.logits(ids, replay=replay), wanted) < 0.01 < distance(subject.logits[:14], wanted) / 10
    np.testing.assert_array_equal(adapted.logits(ids, lora=False), subject.load(path).logits(ids))


def test_a_reply_is_the_same_alone_and_among_other_adapters(subject, tmp_path, monkeypatch):
    subject, names = subject.quantised, ["a", False, "b", "a"]
    lora = {
        name: write_adapter(tmp_path / f"{name}.gguf", subject.path, random_factors(subject.path, seed, 2 + seed))
        for seed, name in enumerate("ab")
    }
    options = GREEDY | {"max_tokens": 4, "logprobs": 1}
    alone = {name: subject.load(lora=lora.get(name), repack=False, draft="off") for name in set(names)}
    wanted = [facts(alone[name].generate(subject.ids[:20], **options)) for name in names]
    act_large(monkeypatch)
    model = subject.load(lora=lora, repack=True, threads=2, **drafting(subject))
    streams = [model.submit([subject.ids[:20]], lora=name, **options)[0] for name in names]
    assert [facts(stream.result()) for stream in streams] == wanted and wanted[0] != wanted[2]
