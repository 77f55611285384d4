"""The ways to use a model. Each yields named results, which no setting of `load` may change by a bit."""

import numpy as np
import pytest
from subjects import CONTEXT

import pymoe

USES = []
GREEDY = {"temperature": 0, "ignore_eos": True}
SEEDED = {"temperature": 0.9, "seed": 7, "ignore_eos": True}
WORDS = {"type": "json_schema", "schema": {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 9}}


def use(function):
    USES.append(function)
    return function


def facts(reply):
    return reply.tokens, reply.text, reply.finish_reason, reply.logprobs


@use
def logits(model, subject):
    np.testing.assert_array_equal(model.logits(subject.ids[:70]), subject.logits[:70])
    # Under a budget, many tokens bring in a whole table of embeddings, and would hide a row that was not fetched.
    yield "one token", model.logits([model.vocab_size - 1])
    for schedule in subject.schedules[1:]:
        yield f"under {schedule}", model.logits(subject.ids[:9], schedule)


@use
def a_batch(model, subject):
    """More replies than slots, each with a schedule and a sampler of its own."""
    samplers = [GREEDY | {"repeat_penalty": 1.3}, SEEDED, GREEDY | {"logprobs": 2}, SEEDED | {"n": 2}]
    samplers.append({"seed": 1, "response_format": WORDS})
    streams = []
    for length, schedule, options in zip([1, 17, 50, 16, 3], subject.schedules, samplers, strict=True):
        streams += model.submit([subject.ids[:length]], max_tokens=6, expert_layers=schedule, **options)
    for number, stream in enumerate(streams):
        yield f"reply {number}", facts(stream.result())


@use
def a_conversation(model, subject):
    """Prompts that extend, repeat and branch from earlier ones, over the edge of a page and up to a full context."""
    first = model.generate(subject.ids[:250], 10, **SEEDED)
    yield "the first turn", facts(first)
    history = first.prompt_tokens + first.tokens + subject.ids[:9]
    yield "the second turn", facts(model.generate(history, 4, logprobs=1, **GREEDY))
    yield "the same again", facts(model.generate(history, 2, logprobs=1, **SEEDED))
    yield (
        "another schedule",
        facts(model.generate(history[:20], 2, logprobs=1, expert_layers=subject.schedules[1], **GREEDY)),
    )
    yield "an early branch", facts(model.generate([*history[:40], 21], 2, logprobs=1, **GREEDY))
    last = model.generate((history + subject.ids)[: CONTEXT - 7], **GREEDY)
    assert (len(last.tokens), last.finish_reason) == (7, "length")
    yield "to the end of the context", facts(last)


@use
def sessions(model, subject):
    """Wherever a session has been, its logits are those of one pass over its tokens."""

    def advance(session, *ends):
        for end in ends:
            np.testing.assert_array_equal(session.eval(subject.ids[len(session) : end]), subject.logits[end - 1])

    session = model.session()
    advance(session, 1, 3, 20, 53)
    fork = session.fork()
    yield "a reply", facts(session.generate([25], 6, logprobs=1, **SEEDED))
    yield "after the reply", session.eval([26])
    session.rewind(51)
    advance(session, 52)
    session.rewind(30)  # further back than a recurrent state can go
    advance(session, 31)
    advance(fork, 255, 256, 258)
    fork.rewind(254)
    fork.save(subject.folder / "session")
    restored = model.load_session(subject.folder / "session")
    advance(restored, 257, CONTEXT - 1)
    with pytest.raises(pymoe.ContextError):
        restored.eval([25, 26])
    advance(restored, CONTEXT)


@use
def scores(model, subject):
    rows = subject.logits[:40].astype(np.float64)
    each = rows[range(40), subject.ids[1:41]] - np.log(np.exp(rows).sum(1))
    found = model.score(subject.ids[:20], [subject.ids[20:21], subject.ids[20:41]])
    assert found == pytest.approx([each[19], each[19:].sum()], abs=2e-3)
    yield "scores", found


@use
def taps_and_traces(model, subject):
    yield "taps", model.tap(subject.ids[:5], "*")
    if subject.routed_layers:
        schedule = subject.schedules[2]
        stepped = model.trace(subject.ids[:12], schedule, max_tokens=3, **SEEDED)
        whole = model.trace(stepped.tokens, schedule)
        np.testing.assert_equal((stepped.experts, stepped.weights), (whole.experts, whole.weights))
        yield "a trace", (stepped.tokens, stepped.experts, stepped.weights)


@use
def steered_routing(model, subject):
    """A prompt's own schedule, patches, one expert's output, replay, and the experts that ran."""
    ids = subject.ids[:20]
    add = {"token_embd": np.linspace(-1, 1, model.tap(ids[:1], "token_embd")["token_embd"].shape[-1])}
    yield "a patch", model.logits(ids, add=add)
    if subject.routed_layers:
        layer, both = subject.routed_layers[-1], {"prompt_expert_layers": subject.schedules[2], "add": add}
        reply = model.generate(ids, 4, logprobs=1, return_routed_experts=True, **both, **SEEDED)
        yield "a steered reply", (facts(reply), reply.experts)
        name = f"blk.{layer}.expert.{reply.experts[layer][0, 0]}"
        output = model.tap(ids, name, replay=reply, add=add)[name]
        yield "one expert", (output, model.logits(ids, replay=reply, add=add, replace={name: -output}))
