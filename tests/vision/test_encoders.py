"""Each vision family against transformers, from the pixels on, and with the features that images meet."""

import pickle

import numpy as np
import pytest
from command_line import error_line, json_output, output
from golden_models import THRESHOLD, distance, model_path
from seeing_models import REPLY, asking, parts, picture, reference

import pymoe


def replied(model, messages, **options):
    """A reply that is made to be REPLY, and the logits before each of its tokens."""
    rows = {}

    def force(ids, logits):
        at = next(at for at in range(len(REPLY), -1, -1) if not at or ids[-at:] == REPLY[:at])
        rows[at] = logits.copy()
        return np.where(np.arange(len(logits)) == REPLY[at], np.float32(0), -np.inf)

    reply = model.chat(messages, max_tokens=len(REPLY), logits_processor=force, **options)
    return reply, np.array([rows[at] for at in range(len(REPLY))])


def test_two_images_match_transformers(isa, case, checkpoint):
    reply, logits = replied(pymoe.load(f"{checkpoint[:-5]}:F32", threads=2), asking(*parts()))
    wanted = reference(case)
    assert reply.prompt_tokens == wanted["prompt"].tolist()
    assert distance(logits, wanted["logits"]) < THRESHOLD


def test_prefixes_are_keyed_by_what_an_image_shows(checkpoint, tmp_path):
    first, other = asking("See", picture(40, 30), "this."), asking("See", picture(40, 30, seed=2), "this.")
    plain = pymoe.load(checkpoint, threads=1, cache_ram=0, draft="off")
    with pymoe.load(checkpoint, threads=2, cache_dir=tmp_path) as model:
        for messages, is_known in (first, False), (other, False), (first, True):
            reply, logits = replied(model, messages)
            np.testing.assert_array_equal(logits, replied(plain, messages, cache_prompt=False)[1])
            assert (reply.usage.cached_tokens > reply.usage.prompt_tokens // 2) == is_known


def test_no_setting_changes_what_is_seen(checkpoint, monkeypatch):
    messages = asking(*parts())
    wanted = replied(pymoe.load(checkpoint, threads=1, draft="off"), messages)[1]
    monkeypatch.setattr("pymoe.engine.runner.BATCH_TOKENS", 80)
    monkeypatch.setattr("pymoe.generation.steps.SHARED_STEP_TOKENS", 8)
    model = pickle.loads(pickle.dumps(pymoe.load(checkpoint, threads=3, memory_budget="200M")))
    (busy,) = model.submit([[30, 31]], max_tokens=300, ignore_eos=True)
    next(iter(busy))
    np.testing.assert_array_equal(replied(model, messages)[1], wanted)
    busy.close()


def test_an_mmproj_file_gives_what_its_checkpoint_does(checkpoint, tmp_path):
    text, encoder, image = tmp_path / "m.gguf", tmp_path / "mmproj-m.gguf", tmp_path / "i.png"
    output("convert", checkpoint, "-o", text)
    output("convert", checkpoint, "--mmproj", "-o", encoder)
    picture(33, 50).save(image)
    line = "-p", "What?", "--image", image, "-n", 6, "--temp", 0, "--ignore-eos"
    wanted = json_output("run", checkpoint, *line)["tokens"]
    assert json_output("run", text, "--mmproj", encoder, *line)["tokens"] == wanted
    assert json_output("run", tmp_path, *line)["tokens"] == wanted
    assert "no vision encoder" in error_line("run", text, *line)
    assert "no vision encoder" in error_line("run", checkpoint, "--no-mmproj", *line)
    assert "another model" in error_line("run", model_path("olmoe"), "--mmproj", encoder, *line)


def test_a_limit_on_tokens_shrinks_an_image(checkpoint):
    messages = asking(picture(90, 60))
    usual, small = (len(pymoe.load(checkpoint, image_max_tokens=most).apply_template(messages)) for most in (None, 8))
    assert small < usual


@pytest.mark.parametrize("suffix", ["json", "npz"])
def test_a_trace_marks_image_tokens(gemma, suffix, tmp_path):
    model = pymoe.load(gemma)
    trace = model.trace(asking(*parts()), max_tokens=2, temperature=0)
    assert len(trace.images) == 2
    assert trace.is_image.tolist() == [piece == "<|image|>" for piece in trace.pieces]
    trace.save(path := tmp_path / f"trace.{suffix}")
    assert pymoe.Trace.read(path).images == trace.images
    table = pymoe.Traces([model.trace("plain"), trace]).table()
    assert {*table["piece"][table["is_image"]]} == {"<|image|>"}


def test_text_cannot_pass_for_an_image(gemma):
    model = pymoe.load(gemma)
    (pad,) = model.tokenize("<|image|>", add_special=False)
    plain, forged = (model.apply_template(asking(text, picture(20, 20))).count(pad) for text in ("a", "<|image|>"))
    assert plain == forged
