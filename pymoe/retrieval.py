"""Embedding and reranking: many texts in each step, and a vector or a score for each."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pymoe.checkpoints.pooling import POOLINGS
from pymoe.engine.cache import Context
from pymoe.engine.engine import Engine
from pymoe.engine.runner import Runner
from pymoe.engine.steering import Steering
from pymoe.engine.step import Piece
from pymoe.engine.stretches import Patch
from pymoe.errors import ContextError, InputError, ModelError
from pymoe.kernels.isa import dequantize
from pymoe.models.blocks.network import Network

#: How Qwen3's rerankers are asked, from their model card. A file may have its own.
_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
#: A shorter start that all texts share is not worth a step of its own.
_LEAST_SHARED = 16
#: In the mean of a text of up to this many tokens, the rounding of its first and last counts for much.
_SHORT = 16
_RANK = 4  # GGUF's `pooling_type` of a reranker


class Retrieval:
    """One call's view of a model. Texts longer than `ctx_size` are refused, or with `truncate` lose their end."""

    def __init__(self, engine: Engine, steering: Steering, ctx_size: int, truncate: bool) -> None:
        self._engine, self._steering, self._size, self._truncates = engine, steering, ctx_size, truncate
        self._tokenizer, self._is_encoder = engine.tokenizer, bool(engine.graph.whole_sequence)
        #: The tokens of the texts so far.
        self.tokens = 0

    def embed(self, texts: Sequence[str | list[int]], pooling: str | None, dimensions: int | None) -> np.ndarray:
        """float32 [texts, dimensions], of length 1. Lists of ids are taken as they are."""
        config, width = self._engine.config, self._engine.runner.state_width
        if pooling is None and not (pooling := POOLINGS.get(config.integer("pooling_type", 0))):
            kind = "a reranker" if self.reranks_only else "not an embedding model: its file does not say how to pool"
            raise InputError(f"the model is {kind}; to embed with it all the same, give pooling=mean, cls or last")
        if pooling not in POOLINGS.values():
            raise InputError(f"pooling is {pooling!r:.40}; expected one of {', '.join(POOLINGS.values())}")
        if dimensions is not None and (not hasattr(dimensions, "__index__") or not 0 < dimensions <= width):
            raise InputError(f"dimensions is {dimensions!r:.40}; expected 1 to {width}")
        prompt, is_lower = config.text("pooling.prompt", ""), config.flag("pooling.lowercase", False)
        sequences = []
        for index, text in enumerate(texts):
            if isinstance(text, str):
                body = self._ids((prompt + text).lower() if is_lower else prompt + text, specials=self._is_encoder)
                sequences.append(self._fitted(self._tokenizer.with_bos([]), body, self._tokenizer.closing, index))
            else:
                sequences.append(self._fitted([], text, [], index))
        vectors, engine = np.empty((len(sequences), width), np.float32), self._engine
        may_refine = config.architecture == "bert" and pooling == "mean"
        for is_short, runner in (False, engine.runner), (True, None):
            if some := [at for at, ids in enumerate(sequences) if is_short == (may_refine and len(ids) <= _SHORT)]:
                vectors[some] = self._pooled(runner or engine.fine_runner, [sequences[at] for at in some], pooling)
        vectors = vectors[:, :dimensions]
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))

    def rerank(self, query: str, documents: Sequence[str]) -> list[float]:
        """The logit of each document's answering the query."""
        weights, bias = self._judge
        if self._is_encoder:
            asked = self._ids(query, specials=True)[: self._size // 2 if self._truncates else None]
            opening, closing = self._tokenizer.with_bos([]) + asked + self._tokenizer.between, self._tokenizer.closing
            bodies = (self._ids(document, specials=True) for document in documents)
        else:
            question = str(self._engine.metadata.get("tokenizer.chat_template.rerank", _QUESTION))
            (start, _, middle), end = (
                question.partition("{document}")[0].partition("{query}"),
                question.partition("{document}")[2],
            )
            cut = start.rfind(">\n") + 1  # past the last marker, text is tokenized together, and holds no markers
            opening, closing = self._tokenizer.encode(start[:cut]), self._ids(end, specials=True)
            bodies = (self._ids(start[cut:] + query + middle + document, specials=False) for document in documents)
        sequences = [self._fitted(opening, body, closing, index) for index, body in enumerate(bodies)]
        states = self._pooled(self._engine.runner, sequences, "cls" if self._is_encoder else "last", len(opening))
        if "cls" in (net := self._net):
            hidden = np.einsum("tc,rc->tr", states, net.table("cls", net.width))  # `@` would wake other threads
            states = np.tanh(hidden + net.vector("cls.bias", hidden.shape[1]))
        return (np.einsum("tc,c->t", states, weights) + bias).tolist()

    @property
    def reranks_only(self) -> bool:
        return "cls.output" in self._net or self._engine.config.integer("pooling_type", 0) == _RANK

    @cached_property
    def _net(self) -> Network:
        return Network(self._engine.config, self._engine.file.tensors)

    @cached_property
    def _judge(self) -> tuple[np.ndarray, float]:
        """The weights and the bias that make a logit of a pair's last hidden values."""
        net, path = self._net, self._engine.file.path
        if "cls.output" in net:
            if self._is_encoder and "cls" not in net:
                raise ModelError(f"{path} lacks its pooler, which llama.cpp's converter drops; load the checkpoint")
            rows = net.table("cls.output", net.width)
            biases = net.vector("cls.output.bias", len(rows)) if "cls.output.bias" in net else np.zeros(len(rows))
            labels = list(net.config.raw("classifier.output_labels", ()))
            if len(rows) > 2:
                raise InputError(f"the model is a classifier with {len(rows)} labels, and not a reranker")
            signs = np.array([1] if len(rows) == 1 else [1, -1] if labels[:1] == ["yes"] else [-1, 1], np.float32)
            return (signs[:, None] * rows).sum(axis=0), float((signs * biases).sum())
        words = [self._ids(word, specials=True) for word in ("yes", "no", "<|im_start|>")]
        if self._is_encoder or net.config.integer("pooling_type", 0) in POOLINGS or {*map(len, words)} != {1}:
            raise InputError("the model is not a reranker: it has no classifier, and cannot be asked as Qwen3's are")
        head = self._engine.runner.head.matrix
        yes, no = dequantize(head.slices[0][words[0] + words[1]], head.format)
        return yes - no, 0

    def _ids(self, text: str, specials: bool) -> list[int]:
        """Of a text that is far too long, only the start is tokenized."""
        return self._tokenizer.encode(text, add_special=False, parse_special=specials, enough=self._size + 1)

    def _fitted(self, opening: list[int], body: list[int], closing: list[int], index: int) -> list[int]:
        room = self._size - len(opening) - len(closing)
        if room < 0 or (len(body) > room and not self._truncates):
            raise ContextError(
                f"text {index} is longer than the {self._size} tokens that the model takes; truncate cuts it",
                tokens=self._size - room + len(body),
            )
        if not (ids := opening + body[:room] + closing):
            raise InputError(f"text {index} has no tokens")
        self._engine.runner.check_ids(ids)
        self.tokens += len(ids)
        return ids

    def _pooled(self, runner: Runner, sequences: list[list[int]], pooling: str, second: int = 0) -> np.ndarray:
        """float32 [sequences, width]. `second` is where a pair's second text begins."""
        pooled = np.zeros((len(sequences), runner.state_width), np.float32)
        types: Any = self._net.table("token_types", runner.state_width) if second and "token_types" in self._net else []
        for batch in self._steps(runner, sequences, pooling):
            pieces = [piece for _, piece in batch]
            if len(types) > 1:  # the graph gives every token the first type
                pieces = [_with_second_type(piece, second, types[1] - types[0]) for piece in pieces]
            states, row = runner.states(pieces).final, 0
            for index, piece in batch:
                own, row = states[row : row + piece.wanted], row + piece.wanted
                pooled[index] += own.sum(axis=0) / len(sequences[index]) if pooling == "mean" else own[:1].sum(axis=0)
        if not np.isfinite(pooled).all():
            raise ModelError("the model gave NaN or infinity; its weights may be damaged")
        return pooled

    def _steps(self, runner: Runner, sequences: list[list[int]], pooling: str) -> Iterator[list[tuple[int, Piece]]]:
        """The pieces of each step, with the numbers of their sequences. Run each before asking for the next."""
        start = runner.steer(runner.context(self._steering.schedule), self._steering.stretches([]))
        if pooling == "last" and not self._is_encoder and len(sequences) > 1:
            lowest, highest = min(sequences), max(sequences)
            most = min(map(len, sequences)) - 1
            if (shared := next((at for at in range(most) if lowest[at] != highest[at]), most)) >= _LEAST_SHARED:
                runner.evaluate(start, lowest[:shared], wanted=0)
        waiting, begun = deque(range(len(sequences))), dict[int, Context]()
        while waiting:
            batch, room = list[tuple[int, Piece]](), runner.batch_tokens
            while waiting and room > 0:
                ids, context = sequences[index := waiting[0]], begun.pop(waiting[0], None) or start.fork()
                if self._is_encoder and batch and len(ids) > room:
                    break
                done = len(context)
                part = ids if self._is_encoder else ids[done : done + min(room, runner.step_tokens(context))]
                ends = done + len(part) == len(ids)
                wanted = int(ends) if pooling == "last" else len(part) * (pooling == "mean" or not done)
                batch.append((index, Piece(context, part, wanted)))
                if not ends:
                    begun[index] = context
                    break
                room -= len(sequences[waiting.popleft()]) - done
            yield batch


def _with_second_type(piece: Piece, second: int, change: np.ndarray) -> Piece:
    return piece._replace(
        patches=(Patch("token_embd", True, (np.arange(len(piece.ids)) >= second)[:, None, None] * change),)
    )
