"""Folders that PEFT writes, against PEFT."""

import pytest
from golden_checkpoints import edit_json, unpack_checkpoint
from golden_models import THRESHOLD, distance, expected, model_path

import pymoe

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
peft = pytest.importorskip("peft", reason="peft is not installed")

CASES = ["llama", "mixtral", "qwen2moe", "qwen3moe", "qwen35moe", "qwen3next", "granitemoe", "gpt-oss", "llama4"]
CASES += ["gemma4-moe", "gemma4-dense", "deepseek2", "deepseek3", "glm4moe", "olmoe", "minimax-m2", "lfm2moe"]


def adapted(case, folder, **settings):
    """Adapt every linear layer, router and expert with random factors. Returns some ids, and PEFT's logits."""
    base = transformers.AutoModelForCausalLM.from_pretrained(
        unpack_checkpoint(case, folder / "base"), dtype=torch.float32
    )
    linear = [name for name, each in base.named_modules() if type(each) is torch.nn.Linear and ".layers." in name]
    bare = [
        name
        for name, each in base.named_parameters()
        if ".layers." in name and each.ndim > 1 and name.removesuffix(".weight") not in linear
        and not any(word in name for word in ("conv", "bias"))
    ]  # fmt: skip
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=3, lora_alpha=5, target_modules=linear, target_parameters=bare, **settings)
    )
    ids = expected(case)["tokens"][:24].tolist()
    with torch.no_grad():
        for name, each in model.named_parameters():
            if "lora_" in name:
                each.normal_(0, 0.1)
        model.save_pretrained(folder / "adapter")
        return ids, model.eval()(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_matches_peft(case, tmp_path):
    ids, wanted = adapted(case, tmp_path)
    model = pymoe.load(model_path(case), lora=tmp_path / "adapter")
    assert distance(model.logits(ids), wanted) < THRESHOLD < distance(model.logits(ids, lora=False), wanted) / 10


def test_ranks_and_scales_that_differ_by_module(tmp_path):
    ids, wanted = adapted(
        "qwen3moe", tmp_path, use_rslora=True, rank_pattern={"q_proj": 6}, alpha_pattern={"v_proj": 1}
    )
    assert distance(pymoe.load(model_path("qwen3moe"), lora=tmp_path / "adapter").logits(ids), wanted) < THRESHOLD


def test_what_is_not_plain_lora_is_refused(tmp_path):
    adapted("llama", tmp_path, modules_to_save=["norm"])
    with pytest.raises(pymoe.ModelError, match=r"norm.*not a LoRA factor"):
        pymoe.load(model_path("llama"), lora=tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", use_dora=True)
    with pytest.raises(pymoe.ModelError, match="use_dora"):
        pymoe.load(model_path("llama"), lora=tmp_path / "adapter")
