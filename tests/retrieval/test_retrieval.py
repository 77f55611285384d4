"""Embedding and reranking, against the encoders' definitions in NumPy."""

import numpy as np
import pytest
from encoders import CONFIGS, LENGTH, Encoder, write_pooling
from golden_checkpoints import unpack_checkpoint
from golden_models import THRESHOLD, distance, model_path
from hypothesis import given, settings
from hypothesis import strategies as st
from live_server import HELLO, serving
from openai import OpenAI

import pymoe

TEXTS = ["The tide is rising.", "", "Café in 東京?", "a  b\tc", "the " * 50]
EMBEDDERS, RERANKERS = ([case for case in CONFIGS if ("reranker" in case) == ranks] for ranks in (False, True))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(case, type=":F32", pooling="mean_tokens", **options):
        return pymoe.load(f"{Encoder(case).write(tmp_path_factory.mktemp('encoder'), pooling)}{type}", **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYMOE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield load


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("case", EMBEDDERS)
@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_embeddings_match_the_definition(isa, load, case, pooling):
    states = map(Encoder(case).states, TEXTS)
    wanted = np.array([each.mean(0) if pooling == "mean_tokens" else each[0] for each in states])
    model = load(case, pooling=pooling, threads=2)
    assert model.embed(TEXTS).dtype == np.float32 and distance(model.embed(TEXTS), unit(wanted)) < THRESHOLD / 10
    assert distance(model.embed(TEXTS, dimensions=8), unit(wanted[:, :8])) < THRESHOLD / 10
    rounded = load(case, "", pooling)
    assert rounded.path.parent.name == "Q8_0" and (rounded.embed(TEXTS) * unit(wanted)).sum(1).min() > 0.999


@pytest.mark.parametrize("case", RERANKERS)
def test_scores_match_the_definition(isa, load, case):
    wanted = [Encoder(case).score("tide?", text) for text in TEXTS]
    assert load(case).rerank("tide?", TEXTS) == pytest.approx(wanted, abs=1e-3)


def test_an_encoder_has_a_schedule_and_a_trace(load):
    model, encoder = load("nomic-moe"), Encoder("nomic-moe")
    for count in 1, 4:
        wanted = unit(np.array([encoder.states(text, experts=count).mean(0) for text in TEXTS]))
        assert distance(model.embed(TEXTS, model.make_schedule(count, rescale=False)), wanted) < THRESHOLD / 10
    assert model.trace("the tide").experts[1].shape == (4, 2)


@pytest.mark.parametrize("case", ["bert", "nomic-moe", "qwen3", "qwen35moe"])
def test_a_vector_does_not_depend_on_the_other_texts(load, case, monkeypatch):
    monkeypatch.setattr("pymoe.engine.runner.BATCH_TOKENS", 48)
    model = load(case, "", threads=2) if case in CONFIGS else pymoe.load(model_path(case), threads=2)

    @given(
        st.lists(st.lists(st.integers(4, 90), min_size=1, max_size=55), max_size=6), st.sampled_from(["mean", "last"])
    )
    @settings(max_examples=12)
    def check(texts, pooling):
        texts = [[*range(10, 30), *ids] for ids in texts]
        for ids, vector in zip(texts, model.embed(texts, pooling=pooling), strict=True):
            np.testing.assert_allclose(model.embed([ids], pooling=pooling)[0], vector, atol=1e-6)

    check()


def test_a_causal_embedder_takes_its_last_token_s_state(load, tmp_path):
    write_pooling(folder := unpack_checkpoint("qwen3", tmp_path), "lasttoken")
    model = pymoe.load(f"{folder}:BF16")
    wanted = [model.tap(model.tokenize(text), "output_norm")["output_norm"][-1] for text in TEXTS[2:]]
    np.testing.assert_allclose(model.embed(TEXTS[2:]), unit(np.array(wanted)), atol=1e-6)


def test_a_long_text_is_refused_unless_it_may_be_cut(load):
    embedder, reranker = load("bert"), load("bert-reranker")
    with pytest.raises(pymoe.ContextError, match=f"text 1 is longer than the {LENGTH} tokens"):
        embedder.embed(["a", "the " * 1_000_000])
    with pytest.raises(pymoe.ContextError):
        reranker.rerank("a", ["the " * LENGTH])
    np.testing.assert_array_equal(
        embedder.embed(["the " * 999], truncate=True), embedder.embed(["the " * (LENGTH - 2)])
    )
    assert reranker.rerank("a", ["the " * 999], truncate=True) == reranker.rerank("a", ["the " * (LENGTH - 4)])


def test_a_model_of_the_wrong_kind_says_so(load):
    embedder, reranker, chat = load("bert"), load("bert-reranker"), pymoe.load(model_path("olmoe"))
    for call, words in [
        (lambda: embedder.generate("a"), "an encoder"),
        (lambda: embedder.chat(HELLO), "an encoder"),
        (lambda: embedder.logits([5]), "an encoder"),
        (lambda: embedder.session(), "an encoder"),
        (lambda: embedder.perplexity("a " * 99, ctx_size=16), "an encoder"),
        (lambda: embedder.rerank("a", ["b"]), "not a reranker"),
        (lambda: embedder.embed("one text"), "a list"),
        (lambda: embedder.embed(["a"], dimensions=65), "1 to 64"),
        (lambda: reranker.embed(["a"]), "a reranker"),
        (lambda: chat.embed(["a"]), "not an embedding model"),
    ]:
        with pytest.raises(pymoe.InputError, match=words):
            call()


def test_one_server_chats_embeds_and_reranks(load):
    embedder, reranker = load("bert", threads=1), load("bert-reranker", threads=1)
    with serving(embedder=("e", embedder), reranker=("r", reranker)) as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http)
        assert [model.id for model in client.models.list()] == ["small", "e", "r"]
        assert embedder.engine.runner.workers is server.model.engine.runner.workers
        assert client.chat.completions.create(model="small", messages=HELLO, max_tokens=1).choices
        for options in {}, {"encoding_format": "float", "dimensions": 8}:  # its default is base64
            found = client.embeddings.create(model="e", input=TEXTS, **options)
            wanted = embedder.embed(TEXTS, dimensions=options.get("dimensions"))
            np.testing.assert_array_equal(np.float32([each.embedding for each in found.data]), wanted)
            assert found.usage.total_tokens == sum(len(embedder.tokenize(text)) for text in TEXTS)
        body = {"query": "tide?", "documents": TEXTS, "top_n": 3, "return_documents": True}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        assert [each["index"] for each in results] == np.argsort(reranker.rerank("tide?", TEXTS))[:-4:-1].tolist()
        assert all(
            0 < each["relevance_score"] < 1 and each["document"]["text"] == TEXTS[each["index"]] for each in results
        )
        for wrong in {"input": []}, {"input": "the " * 99}, {"input": [1.5]}, {"input": "a", "dimensions": 0}:
            assert server.http.post("/v1/embeddings", json=wrong).status_code == 400
        assert server.http.post("/v1/embeddings", json={"input": "the " * 99, "truncate": True}).status_code == 200


def test_an_encoder_can_be_a_server_s_only_model(load):
    with serving(model=load("bert")) as server:
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 200
        assert server.http.get("/props").status_code == server.http.get("/metrics").status_code == 200
        assert "an encoder" in server.http.post("/v1/chat/completions", json={"messages": HELLO}).text


@pytest.mark.parametrize("case", ["bert", "roberta", "nomic", *RERANKERS])
def test_the_definition_agrees_with_transformers(case, tmp_path):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    encoder, texts = Encoder(case), TEXTS[: 1 + (case in RERANKERS)]
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"head_dim": 16} if case == "nomic" else {}
    kind = transformers.AutoModelForSequenceClassification if case in RERANKERS else transformers.AutoModel
    theirs, encoded = (
        kind.from_pretrained(encoder.write(tmp_path), layer_norm_eps=1e-5, **sizes),
        encoder.tokenizer.encode(*texts),
    )
    with torch.no_grad():
        found = theirs(torch.tensor([encoded.ids]), token_type_ids=torch.tensor([encoded.type_ids]))[0][0].numpy()
    np.testing.assert_allclose(found, encoder.score(*texts) if case in RERANKERS else encoder.states(*texts), atol=1e-4)
