"""Conversions of models that transformers makes afresh: as it saves them, and at the published sizes."""

import numpy as np
import pytest
from cases import CASES, PUBLISHED_SIZES
from golden_models import THRESHOLD, distance
from head_logits import head_logits

import pymoe
from pymoe.convert.conversion import convert

pytestmark = pytest.mark.slow


@pytest.fixture
def make():
    pytest.importorskip("transformers")
    import make

    return make


def converted(folder):
    convert(folder, folder / "model.gguf", "F32", threads=1)
    return folder / "model.gguf"


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_as_transformers_saves_it(make, case, tmp_path):
    wanted = make.write_checkpoint(case, tmp_path / case, published=False)
    found = pymoe.load(converted(tmp_path / case), threads=1).logits(wanted["tokens"])
    assert distance(found, wanted["logits"]) <= THRESHOLD


def near_ties(model, ids):
    """The tokens at which two experts score within the KV cache's rounding, so that either may be picked."""
    tied = np.zeros(len(ids), bool)
    for layer, experts in (trace := model.trace(ids)).experts.items() if model.expert_limits else ():
        ranked, k = -np.sort(-trace.all_scores[layer] - trace.selection_bias[layer]), experts.shape[1]
        tied |= ranked[:, k - 1] - ranked[:, k] < 5e-4 * abs(ranked[:, k])
    return tied


@pytest.mark.parametrize("case", PUBLISHED_SIZES)
def test_published_heads_and_expert_counts(make, case, tmp_path):
    wanted = make.write_checkpoint(case, tmp_path / case, PUBLISHED_SIZES[case], 400 if case == "minimax-m3" else 150)
    model, ids = pymoe.load(converted(tmp_path / case), threads=2), wanted["tokens"].tolist()
    whole, session = model.logits(ids), model.session()
    differs = np.abs(whole - wanted["logits"]).max(axis=1) > THRESHOLD * wanted["logits"].std()
    assert differs.mean() < 0.03 and near_ties(model, ids)[differs].all()
    assert np.array_equal([session.eval([id]) for id in ids], whole)
    if "head_logits" in wanted:
        assert distance(head_logits(tmp_path / case / "model.gguf", ids)[0], wanted["head_logits"]) <= THRESHOLD


def test_deepseek4_s_head(make, tmp_path):
    """transformers lacks the head, so it is put together here from a model of one layer and four more weights."""
    import torch
    from safetensors.torch import load_file, save_file

    name, settings = CASES["deepseek4"]
    ids = torch.tensor(make.write_checkpoint("deepseek4", folder := tmp_path / "deepseek4")["tokens"])[None]
    model, states = make.random_model(name, settings), []
    one = make.random_model(name, settings | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}, 1)
    one.lm_head, one.model.hc_head = model.lm_head, model.model.hc_head
    own = {part: 1 + torch.randn(32) / 4 for part in ("enorm", "hnorm")}
    own |= {part: torch.randn(32, 32) / 8 for part in ("e_proj", "h_proj")}

    def projected(x, letter):
        return torch.nn.functional.rms_norm(x, (32,), own[f"{letter}norm"], 1e-6) @ own[f"{letter}_proj"].T

    with torch.no_grad():
        model.model.layers[-1].register_forward_hook(lambda module, inputs, output: states.append(output))
        model(ids)
        before = torch.cat([torch.zeros_like(states[0][:, :1]), states[0][:, :-1]], 1)
        streams = projected(before, "h") + projected(model.model.embed_tokens(ids), "e")[:, :, None]
        one.model.layers[0].register_forward_pre_hook(lambda module, inputs: (streams,))
        wanted = one(ids).logits[0].numpy()
    one.save_pretrained(tmp_path / "head")
    saved = load_file(tmp_path / "head" / "model.safetensors")
    head = {f"mtp.0.{key.partition('layers.0.')[2]}": tensor for key, tensor in saved.items() if "layers.0." in key}
    head |= {f"mtp.0.{part}.weight": tensor for part, tensor in (own | {"norm": saved["model.norm.weight"]}).items()}
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    assert distance(head_logits(converted(folder), ids[0].tolist())[0], wanted) <= THRESHOLD
