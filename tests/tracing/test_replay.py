"""Replaying the experts of a run, and getting them back from a reply."""

from dataclasses import replace

import numpy as np
import pytest
from golden_models import ALL_CASES, KINDS, model_path

import pymoe

IDS = np.random.default_rng(0).integers(10, 300, 600).tolist()
OPTIONS = {"seed": 3, "ignore_eos": True}


def load(case="qwen3moe", **options):
    return pymoe.load(model_path(case), threads=1, ctx_size=1000, **options)


@pytest.mark.parametrize("case", ALL_CASES)
def test_a_run_s_own_trace_gives_its_logits_to_the_bit(case):
    model, ids = load(case), IDS[:20]
    if not model.expert_limits:
        with pytest.raises(pymoe.InputError, match="no experts"):
            model.generate(ids, return_routed_experts=True)
        return
    layer, count = max(model.expert_limits), model.engine.graph.mixtures[max(model.expert_limits)].experts
    sizes = {layer: [[0.2 * expert, 0.5] for expert in range(count)]}
    counts = model.make_schedule(f"{layer}:{min(4, model.expert_limits[layer])}")
    for schedule in None, counts, pymoe.Schedule(counts, True, {layer: 0.2}, sizes=sizes, spared=2):
        assert np.array_equal(
            model.logits(ids, schedule, replay=model.trace(ids, schedule)), model.logits(ids, schedule)
        )


def test_each_token_runs_the_trace_s_experts_however_many_and_over_several_steps():
    model = load()
    trace = model.trace(IDS, model.make_schedule("0:0,1:1,2:7", floor=0.1, rescale=False))
    replayed = model.trace(IDS[:550], replay=trace, max_tokens=2, **OPTIONS)
    for layer, experts in trace.experts.items():
        assert [set(row) - {-1} for row in replayed.experts[layer][:550]] == [set(row) - {-1} for row in experts[:550]]
        assert ((replayed.experts[layer][550:] >= 0).sum(axis=1) == model.schedule[layer]).all()


def test_a_session_replays_a_trace_from_the_position_that_it_has_reached():
    model, ids = load(), [7] * 9
    trace, session = model.trace(ids, "0:1"), model.session()
    found = [session.eval(ids[:3], replay=trace) for _ in range(3)]
    assert np.array_equal(found, model.logits(ids, replay=trace)[2::3])
    with pytest.raises(pymoe.InputError, match="has 9 tokens in layer 0; expected 10"):
        session.eval([7], replay=trace)


@pytest.mark.parametrize("case", KINDS)
def test_a_reply_s_experts_are_a_trace_s_with_the_cache_drafts_and_any_ending(case, tmp_path):
    model, prompt = load(case, cache_dir=tmp_path), IDS[:8] * 5
    options = OPTIONS | {"logit_bias": dict.fromkeys(IDS[:2], 50), "expert_layers": 1, "prompt_expert_layers": 2}
    model.generate(prompt, 1, **options)  # which leaves a prefix that has no record
    ending = {"ignore_eos": False, "logit_bias": {model.tokenizer.eos_id: 1000}}
    for number, way in enumerate([{"max_tokens": 25}, {"max_tokens": 0}, ending | {"max_tokens": 9}]):
        trace = model.trace(prompt, **options | way)
        for reply in model.generate_many([prompt] * 2, return_routed_experts=True, **options | way):
            np.testing.assert_equal(reply.experts, trace.experts)
            assert reply.usage.cached_tokens == 39 or not number
    assert not model.generate(prompt, 1).experts


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35moe"])
def test_a_session_gives_the_experts_of_all_its_tokens_and_a_reply_can_be_replayed(case):
    model = load(case)
    (session := model.session()).eval(IDS[:20])
    assert session.generate(IDS[20:25], 5, return_routed_experts=True).usage.cached_tokens == 0
    session.rewind(22)
    reply = session.generate(IDS[30:33], 5, return_routed_experts=True)
    np.testing.assert_equal(reply.experts, model.trace(session.tokens).experts)
    assert np.array_equal(model.logits(session.tokens, replay=reply), model.logits(session.tokens))


def test_a_wrong_trace_is_refused_by_name_and_leaves_a_session_as_it_was():
    model, ids = load(), IDS[:3]
    trace, (session, untouched) = model.trace(ids), (model.session(), model.session())
    wrong = {
        "replay is 'trace.npz'; expected a trace": "trace.npz",
        "other tokens: its token 1 is 7": model.trace([ids[0], 7, 8]),
        "has 2 tokens in layer 0; expected 3": model.trace(ids[:2]),
        "has 4 tokens in layer 0; expected 3": {0: [[1]] * 4},
        "another model: its layer 0 has 0 experts": replace(trace, experts={1: trace.experts[1]}),
        "another model: its layer 0 has 99 experts": replace(trace, router_logits={0: np.zeros((3, 99))}),
        "layer 9, which has no experts": {9: [[1]] * 3},
        "layer 0 names expert 99": {0: [[99]] * 3},
        "layer 0 names expert -2": {0: [[-2]] * 3},
        "expert 1 twice": {0: [[1, -1, 1]] * 3},
        r"the shape \[3\]": {0: [1, 2, 3]},
        "an array of integers": {0: [[1.0]] * 3},
        "expert 5, which the schedule bans": {1: [[5]] * 3},
    }
    for message, replay in wrong.items():
        with pytest.raises(pymoe.InputError, match=message):
            session.eval(ids, model.make_schedule(ban={1: [5]}) if "bans" in message else 1, replay=replay)
    assert np.array_equal(session.eval(ids), untouched.eval(ids))
