"""A token's logits do not depend on threads, chunks, other sequences, or what memory held before."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import MODELS, widened

import pymoe
from pymoe.engine.buffers import BufferPool
from pymoe.engine.step import Piece
from pymoe.kernels._kernels import supported

NAMES = ["gemma4-moe", "gpt-oss", "scout", "deepseek3", "nemotron-puzzle", "qwen35moe", "bailingmoe3"]
SCHEDULES = [None, 0, 1, 7]
# Every word of the first is a NaN, and of the second a large index or number.
FILLS = [0xFF, 0x7E]
TOKENS = 270


@pytest.fixture(scope="module", params=[*NAMES, "beam quantised", "gemma4-dense quantised"])
def path(request, tmp_path_factory):
    name, _, quantised = request.param.partition(" ")
    small = widened(MODELS[name], ("Q4_K", "Q6_K", "Q5_1", "Q8_0")) if quantised else MODELS[name]
    return small.write(tmp_path_factory.mktemp("small") / "m.gguf")


@pytest.fixture
def soil(monkeypatch):
    """Fills every page and state when it is taken, and a program's memory before each step."""
    take, fill = BufferPool.take, [0]

    def soiled(pool):
        buffer = take(pool)
        buffer.data[:] = fill[0]
        return buffer

    def before_step(runner, pieces, byte):
        program, fill[0] = runner.program(max(piece.context.policy.max_k for piece in pieces)), byte
        program.arena[: 4 << 20] = program.rooms[:] = byte

    monkeypatch.setattr(BufferPool, "take", soiled)
    return before_step


def test_any_threads_chunks_and_company(isa, path, soil):
    model, random = pymoe.load(path, threads=1), np.random.default_rng(0)
    schedules = [model.make_schedule(count) for count in (SCHEDULES if any(model.schedule) else [None] * 2)]
    texts = [random.integers(model.vocab_size, size=30 if n else TOKENS).tolist() for n in range(len(schedules))]
    alone = [model.logits(ids, schedule) for ids, schedule in zip(texts, schedules, strict=True)]
    assert all(np.isfinite(logits).all() for logits in alone)

    for threads in (2, 3, 8) if isa == supported()[-1] else (5,):
        runner = pymoe.load(path, threads=threads)._engine().runner
        contexts = [runner.context(schedule) for schedule in schedules]
        while open_ones := [n for n in random.permutation(len(texts)) if len(contexts[n]) < len(texts[n])]:
            pieces, wanted = [], []
            for n in open_ones:
                start = len(contexts[n])
                ids = texts[n][start : start + random.choice([1, 2, 5, 17] if n or start > 200 else [1, 49, 130])]
                pieces.append(Piece(contexts[n], ids, random.choice([0, 1, len(ids)])))
                wanted.append(alone[n][start + len(ids) - pieces[-1].wanted : start + len(ids)])
            soil(runner, pieces, random.choice(FILLS))
            assert np.array_equal(runner.step(pieces), np.concatenate(wanted))


def test_one_to_eight_threads(path):
    ids = list(range(40))
    found = [pymoe.load(path, threads=threads).logits(ids) for threads in range(1, 9)]
    assert all(np.array_equal(logits, found[0]) for logits in found)


@pytest.fixture(scope="module", params=["olmoe", "gpt-oss", "qwen35moe"])
def model(request, tmp_path_factory):
    return pymoe.load(MODELS[request.param].write(tmp_path_factory.mktemp("small") / "m.gguf"), threads=1)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["grow", "grow", "fork", "rewind"]), st.integers(0, 7), st.sampled_from([1, 2, 7, 249, 256])
        ),
        min_size=4,
        max_size=10,
    )
)
def test_forks_and_rewinds_never_disturb_each_other(model, moves):
    runner, random = model._engine().runner, np.random.default_rng(0)
    contexts = [runner.context(model.schedule)]
    runner.evaluate(contexts[0], [1] * 7)
    for move, which, count in moves:
        context = contexts[which % len(contexts)]
        if move == "fork":
            contexts.append(context.fork())
        elif move == "grow":
            runner.evaluate(context, random.integers(model.vocab_size, size=count).tolist())
        elif context.can_rewind(length := max(len(context) - count, 0)):
            context.rewind(length)
    for context in contexts:
        assert np.array_equal(
            runner.evaluate(context, [5]), runner.evaluate(runner.context(model.schedule), context.tokens)
        )


def test_the_cache_grows_with_use_and_windows_let_go(tmp_path):
    small = MODELS["gemma4-moe"].but({"attention.sliding_window": 300, "context_length": 1 << 30})
    model = pymoe.load(small.write(tmp_path / "m.gguf"))
    runner = model._engine().runner
    context = runner.context(model.schedule)
    assert not context.buffers()
    runner.evaluate(context, small.ids(1400))
    assert [sorted(group) for group in context.pages] == [[4, 5], [0, 1, 2, 3, 4, 5]]
    assert sum(buffer.data.nbytes for buffer in context.buffers()) == runner.storage.layout.bytes_for(1400)
    assert context.can_rewind(1323) and not context.can_rewind(1322)


def test_a_batch_of_recurrent_sequences_reuses_its_states(tmp_path):
    model = pymoe.load(MODELS["qwen35moe"].write(tmp_path / "m.gguf"))
    runner, seen = model._engine().runner, {}
    pieces = [Piece(runner.context(model.schedule), [n]) for n in range(5)]
    for _ in range(6):
        runner.step(pieces)
        seen |= {piece.context.state.address: piece.context.state.data for piece in pieces}
    assert len(seen) == 10
