"""`pymoe.offload.Experts` against the same sum in PyTorch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymoe

torch = pytest.importorskip("torch", reason="torch is not installed")
pytest.importorskip("transformers", reason="transformers is not installed")
Experts, functional = pymoe.offload.Experts, torch.nn.functional

COUNT, WIDTH, HIDDEN = 5, 256, 64
ACTIVATIONS = {
    "swiglu": lambda g, u: functional.silu(g).clamp(max=2) * u.clamp(-2, 2),
    "geglu": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "shifted_glu": lambda g, u: g.clamp(max=2) * torch.sigmoid(1.702 * g.clamp(max=2)) * (u.clamp(-2, 2) + 1),
    "squared_relu": lambda g, u: u.relu() ** 2,
}


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


GATE, UP = (random(COUNT, HIDDEN, WIDTH, seed=seed) / 16 for seed in (1, 2))
DOWN = random(COUNT, WIDTH, HIDDEN, seed=3) / 8
BIASES = {f"{name}_bias": random(COUNT, n, seed=n) for name, n in (("gate", HIDDEN), ("up", HIDDEN), ("down", WIDTH))}


def built(type="F32", activation="swiglu"):
    gate = None if activation == "squared_relu" else GATE
    limit = 0 if activation in ("geglu", "squared_relu") else 2
    return Experts(gate, list(UP), DOWN, type, activation, limit=limit, threads=2, **BIASES)


def inputs(*tokens, k=2, seed=0):
    ids = torch.randint(-1, COUNT + 1, (*tokens, k), generator=torch.Generator().manual_seed(seed))
    return random(*tokens, WIDTH, seed=seed + 9), ids, random(*tokens, k, seed=seed)


def reference(x, ids, weights, activation="swiglu"):
    total = torch.zeros_like(x)
    for e in range(COUNT):
        hidden = ACTIVATIONS[activation](x @ GATE[e].T + BIASES["gate_bias"][e], x @ UP[e].T + BIASES["up_bias"][e])
        total += (weights * (ids == e)).sum(-1, keepdim=True) * (hidden @ DOWN[e].T + BIASES["down_bias"][e])
    return total


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(isa, activation):
    batch = inputs(2, 7)
    torch.testing.assert_close(built("F32", activation)(*batch), reference(*batch, activation), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("activation", ["swiglu", "shifted_glu", "clamped_glu"])
def test_no_limit_clamps_nothing(isa, activation):
    free, wide = (Experts(GATE, UP, DOWN, "F32", activation, limit=limit, threads=1) for limit in (0, 1e9))
    torch.testing.assert_close(free(*inputs(5)), wide(*inputs(5)))


@settings(max_examples=15)
@given(st.sampled_from([0, 1, 3, 513]), st.integers(0, 7), st.integers(0, 99))
def test_any_number_of_tokens_and_picks_with_gaps_and_repeats(tokens, k, seed):
    batch = inputs(tokens, k=k, seed=seed)
    torch.testing.assert_close(built()(*batch), reference(*batch), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("type", "error"), [("Q8_0", 0.01), ("Q6_K", 0.03), ("Q4_K", 0.1), ("BF16", 0.004)])
def test_types(isa, type, error):
    batch = inputs(20)
    assert 0 < (built(type)(*batch) - reference(*batch)).norm() / reference(*batch).norm() < error


def test_the_result_is_like_the_input_and_casts_leave_the_experts():
    experts, (x, ids, weights) = built(), inputs(4)
    found = experts.half()(x.bfloat16(), ids.int(), weights.double())
    assert torch.equal(found, experts(x.bfloat16().float(), ids, weights).bfloat16())
    assert not list(experts.parameters())


def test_layers_share_scratch_and_threads_take_turns():
    layers, batches = [built("Q8_0"), built("Q8_0", "geglu")] * 8, [inputs(40, seed=seed) for seed in range(16)]
    wanted = [layer(*batch) for layer, batch in zip(layers, batches, strict=True)]
    assert layers[0]._layer._products[2, 2].program.arena is layers[1]._layer._products[2, 2].program.arena
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda layer, batch: layer(*batch), layers, batches), wanted))


@pytest.mark.parametrize(
    ("threads", "torch_threads", "tokens", "used"), [(None, 4, 1, 1), (None, 2, 1, 3), (None, 4, 700, 4), (2, 4, 1, 2)]
)
def test_brief_calls_leave_torch_its_cpus(monkeypatch, threads, torch_threads, tokens, used):
    monkeypatch.setattr("pymoe.system.cpu_limit", lambda *root: 4)
    monkeypatch.setattr("pymoe.engine.threads.default_threads", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: torch_threads)
    experts, batch = Experts(GATE, UP, DOWN, "F32", limit=2, threads=threads, **BIASES), inputs(tokens)
    assert torch.equal(experts(*batch), built()(*batch))
    assert [product.program.workers.count for product in experts._layer._products.values()] == [used]


def test_backward_fails_loudly():
    x, ids, weights = inputs(3)
    found = built()(x.requires_grad_(), ids, weights)
    assert torch.equal(found.detach(), built()(x.detach(), ids, weights))
    with pytest.raises(pymoe.PymoeError, match="for inference"):
        (found + x).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Experts(GATE, UP, DOWN.mT), r"down has shape \(5, 64, 256\); up implies \(5, 256, 64\)"),
        (lambda: Experts(GATE[:4], UP, DOWN), "gate has shape"),
        (lambda: Experts(GATE, UP[0], DOWN), "up is not a tensor"),
        (lambda: Experts(GATE, [UP[0], UP[1, :3]], DOWN), "up is not a tensor"),
        (lambda: Experts(None, UP, DOWN), "take a gate"),
        (lambda: Experts(GATE, UP, DOWN, "IQ2_S"), "cannot store experts"),
        (lambda: Experts(GATE, UP, DOWN, "F32", "tanh"), "the activation is 'tanh'"),
        (lambda: Experts(GATE, UP, DOWN, "F32", "geglu", limit=7), "geglu experts clamp nothing"),
        (lambda: Experts(GATE, UP, DOWN, up_bias=UP[0]), "up_bias has shape"),
        (lambda: built()(torch.ones(1, 8), torch.tensor([[0]]), torch.ones(1, 1)), "expected \\[..., 256\\]"),
        (lambda: built()(torch.ones(1, WIDTH), torch.ones(1, 1), torch.ones(1, 1)), "floats and integers"),
        (lambda: built()(torch.ones(1, WIDTH), torch.tensor([[6]]), torch.ones(1, 1)), "expected 0 to 4"),
        (lambda: built()(torch.ones(1, WIDTH), torch.tensor([[-2]]), torch.ones(1, 1)), "expected 0 to 4"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(pymoe.InputError, match=message):
        call()


def test_without_torch_the_rest_works_and_the_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; from pymoe import *; import pymoe.offload"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stderr.strip().endswith("pip install 'pymoe-runtime[torch]'")
