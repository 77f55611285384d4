"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Jina, Cohere, vLLM and llama-server have it."""

import base64
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field
from scipy.special import expit

from pymoe import Model
from pymoe.errors import InputError
from pymoe.retrieval import Retrieval
from pymoe.serve.answer import Json, new_id
from pymoe.serve.bodies import Body, RoutingBody, Unsupported, listed_prompts
from pymoe.serve.service import Service, schedule_of

#: In one request, as OpenAI allows.
MAX_TEXTS = 2048
Named = tuple[str, Model]


class SearchBody(RoutingBody):
    truncate: bool = False
    #: vLLM's: -1 is `truncate`.
    truncate_prompt_tokens: Literal[-1] | None = None
    instruction: Unsupported = None
    max_tokens_per_doc: Unsupported = None


class EmbeddingsBody(SearchBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: Literal[True] = True


class Document(Body):
    text: str


class RerankBody(SearchBody):
    query: str
    documents: Annotated[list[str | Document], Field(max_length=MAX_TEXTS)] = Field(
        validation_alias=AliasChoices("documents", "texts")
    )
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = False


class Search:
    """Each route has a model of its own, or else the server's main one."""

    def __init__(self, service: Service, embedder: Named | None = None, reranker: Named | None = None) -> None:
        self._service, main = service, (service.name, service.model)
        self._embedder, self._reranker = embedder or main, reranker or main
        self.others = dict(named for named in (embedder, reranker) if named)
        if embedder:  # a model of the wrong kind stops the server from starting
            embedder[1].embed([])
        if reranker:
            reranker[1].rerank("", [])

    def embeddings(self, _: Service, body: EmbeddingsBody) -> Json:
        if not 0 < len(texts := listed_prompts(body.input, "input")) <= MAX_TEXTS:
            raise InputError(f"input has {len(texts)} texts; expected 1 to {MAX_TEXTS}")
        retrieval = self._retrieval(self._embedder[1], body)
        vectors, is_text = retrieval.embed(texts, None, body.dimensions), body.encoding_format == "base64"
        encoded = (base64.b64encode(row.astype("<f4")).decode() if is_text else row.tolist() for row in vectors)
        data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded))
        return {"object": "list", "model": self._embedder[0], "data": data, "usage": _usage(retrieval)}

    def rerank(self, _: Service, body: RerankBody) -> Json:
        """Best first. A score is the probability that the model's logit stands for."""
        retrieval = self._retrieval(self._reranker[1], body)
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        logits = retrieval.rerank(body.query, texts)
        results = [
            {"index": index, "relevance_score": float(expit(logits[index]))}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in sorted(range(len(texts)), key=lambda index: -logits[index])[: body.top_n or None]
        ]
        return {"id": new_id("rerank-"), "model": self._reranker[0], "results": results, "usage": _usage(retrieval)}

    def _retrieval(self, model: Model, body: SearchBody) -> Retrieval:
        lora = self._service.adapter_of(body) if model is self._service.model else body.lora
        return model.retrieval(schedule_of(model, body), body.truncate or bool(body.truncate_prompt_tokens), lora)


def _usage(retrieval: Retrieval) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), retrieval.tokens)
