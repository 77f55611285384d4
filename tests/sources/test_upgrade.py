"""What earlier releases left in the cache still opens, without their losses."""

import shutil

import pytest
from command_line import output
from golden_checkpoints import edit_json, unpack_checkpoint
from golden_models import model_path
from huggingface_hub import hf_hub_download

import pymoe
from pymoe.files.model_file import ModelFile
from pymoe.files.writer import rewrite
from pymoe.sources.paths import resolve

TEMPLATE, INCLUDE, STOPS = "{{ messages[0].content }}", "{% include 'chat_template.jinja' %}", [0, 40, 41, 42]


@pytest.fixture
def folder(tmp_path):
    folder = unpack_checkpoint("granitemoe", tmp_path / "hf")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(folder / "tokenizer_config.json", chat_template=INCLUDE)
    edit_json(folder / "generation_config.json", eos_token_id=STOPS)
    return folder


def as_released(source, cache):
    """Convert into the cache, and leave there what an earlier release would have."""
    path = resolve(source)
    rewrite(ModelFile(path), path, {"tokenizer.ggml.eos_token_ids": None, "tokenizer.chat_template": INCLUDE})
    for hidden in cache.rglob(".*"):
        hidden.unlink()
    return ModelFile(path)


@pytest.mark.parametrize("origin", ["folder", "client's cache", "hub"])
def test_stop_tokens_and_the_template_come_back_and_the_weights_stay(hub, folder, cache, origin):
    hub.publish(folder)
    source = folder if origin == "folder" else "owner/repo"
    old = as_released(source, cache)
    if origin == "hub":
        shutil.rmtree(hub.cache)
    hub.sent.clear()
    new = ModelFile(resolve(source))
    assert (new.path, new.fingerprint, new.metadata["tokenizer.chat_template"]) == (old.path, old.fingerprint, TEMPLATE)
    assert pymoe.load_tokenizer(source).stop_ids >= {*STOPS}
    assert bool(hub.sent) == (origin == "hub") and "model.safetensors" not in hub.sent


def test_it_opens_with_neither_its_checkpoint_nor_the_hub(hub, folder, cache):
    hub.publish(folder)
    old, hub.broken = as_released("owner/repo", cache), "*"
    shutil.rmtree(hub.cache)
    with pytest.warns(match="may lack stop tokens"):
        assert ModelFile(resolve("owner/repo")).fingerprint == old.fingerprint
    hub.broken = ()
    assert pymoe.load_tokenizer("owner/repo").stop_ids >= {*STOPS}


def test_its_checkpoint_is_removed_with_it(hub, folder, cache):
    hub.publish(folder)
    as_released("owner/repo", cache)
    output("models", "--remove", "owner/repo:Q4_K_M")
    assert not hub.held()


def test_a_pointer_to_a_draft_head_or_past_a_url_s_file_is_not_followed(hub, cache, tmp_path):
    model = ModelFile(model_path("glm4moe"))
    rewrite(model, tmp_path / "head", tensors={name: None for name in model.tensors if not name.startswith("blk.4.")})
    hub.files = dict.fromkeys(["m-Q2_K.gguf", "pruned/m-Q2_K.gguf"], model.path.read_bytes())
    hub.files["m-MTP-Q8_0.gguf"] = (tmp_path / "head").read_bytes()
    for source, pointer, wrong, right in [
        ("owner/repo", "Q4_K_M/other", "m-MTP-Q8_0.gguf", "m-Q2_K.gguf"),
        ("hf.co/owner/repo/blob/main/pruned/m-Q2_K.gguf", "M-Q2_K/path", "m-Q2_K.gguf", "pruned/m-Q2_K.gguf"),
    ]:
        (entry := cache / "v1/hub/owner/repo" / pointer).parent.mkdir(parents=True)
        entry.write_text(hf_hub_download("owner/repo", wrong))
        assert str(resolve(source)) == hf_hub_download("owner/repo", right)
