"""What each matrix multiplies on a calibration text. The inputs wait in files, and are read a layer at a time."""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pymoe.engine.engine import Engine
from pymoe.engine.step import Taps
from pymoe.graph.matrix import Matrix
from pymoe.graph.values import Op, Value
from pymoe.kernels._runtime import Kind
from pymoe.kernels.isa import dequantize
from pymoe.kernels.rounding import Importance

#: Every expert also counts this many of its layer's tokens, so that one which the text hardly reaches has a prior.
_PRIOR_TOKENS = 192
_FIRST_SHARE = 0.3
_DAMPING, _KEPT_BYTES = 0.01, 256 << 20


class _Source(NamedTuple):
    tap: str
    #: The layer whose router picks the tokens.
    layer: int | None
    #: The op that turns the tapped values into the matrix's inputs.
    glu: Op | None


class RecordedInputs:
    """Called with a tensor's name and one of its matrices, it gives that matrix's importance. Threads may share it."""

    def __init__(
        self, engine: Engine, chunks: Sequence[Sequence[int]], folder: Path, advance: Callable[[int], object]
    ) -> None:
        self._folder, self._tokens, self._lock = folder, sum(map(len, chunks)), threading.Lock()
        self._is_first = np.concatenate([np.arange(len(chunk)) == 0 for chunk in chunks])
        self._sources: dict[str, _Source] = {}
        self._kept: dict[tuple[_Source, int], Importance] = {}
        taps: dict[Value, str] = {}
        for op in (op for op in engine.graph.ops if op.kind in (Kind.MATMUL, Kind.GLU, Kind.DOWN)):
            x = op.inputs[0]
            glu = x.op if x and x.op.kind == Kind.GLU else None
            x = glu.inputs[0] if glu else x
            x = x.op.inputs[0] if x and x.op.kind == Kind.QUANTIZE else x
            if x and (op.routing or op.matrices[0].count == 1):
                engine.graph.name(tap := taps.setdefault(x, f"input{len(taps)}"), x)
                source = _Source(tap, op.layer if op.routing else None, glu)
                self._sources |= {matrix.name: source for matrix in op.matrices}
        for chunk in chunks:
            found = Taps(list(taps.values()), routing=True)
            engine.runner.evaluate(engine.runner.context(engine.file_schedule), chunk, taps=found)
            for kind, arrays in ("", found.values), ("experts", found.experts), ("weights", found.weights):
                for name, steps in arrays.items():
                    with (folder / f"{kind}{name}").open("ab") as file:
                        file.writelines(np.ascontiguousarray(step, np.float32).data for step in steps)
            advance(1)
        self._read, self._pooled = lru_cache(6)(self._stored), lru_cache(2)(self._mean_moments)

    def __call__(self, name: str, matrix: int) -> Importance | None:
        if (source := self._sources.get(name)) is None:
            return None
        with self._lock:  # up and gate, and queries, keys and values, have the same inputs
            if any(other != source for other, _ in self._kept):
                self._kept.clear()
            if kept := self._kept.get((source, matrix)):
                return kept
        moments = self._moments(source, matrix, is_tied=name == "token_embd.weight")
        importance = Importance.of(moments) if np.isfinite(moments).all() else None
        with self._lock:
            if importance and len(self._kept) * moments.nbytes < _KEPT_BYTES:
                self._kept[source, matrix] = importance
        return importance

    def relief(self, name: str) -> float:
        """The share of a plain rounding's error that is left with feedback, judged by the first matrix."""
        if not (importance := self(name, 0)) or importance.feedback is None:
            return 1
        weights, feedback = importance.weights, importance.feedback
        return float(weights.sum() / (weights.sum() + np.einsum("jk,jk,j", feedback, feedback, weights)))

    def _moments(self, source: _Source, expert: int, is_tied: bool) -> np.ndarray:
        x = self._read(source.tap)
        if source.layer is None:
            x = _hidden(source.glu, 0, x) if source.glu else x
            rest = x[~self._is_first]
            moments = _steadied(
                rest.T @ rest, len(x), 0.3 if is_tied else _DAMPING
            )  # a tied matrix is read by rows too
            return _with_first(moments, x[self._is_first], _FIRST_SHARE)
        tokens, places = np.nonzero(self._read(f"experts{source.layer}") == expert)
        all_weights, is_first = self._read(f"weights{source.layer}"), self._is_first[tokens]
        weights, usual = all_weights[tokens, places], np.sqrt(np.square(all_weights).mean())
        if source.glu:
            others = np.flatnonzero(~self._is_first)
            others = others[np.arange(_PRIOR_TOKENS) * len(others) // _PRIOR_TOKENS]
            weights = np.concatenate([weights, np.full(_PRIOR_TOKENS, usual / 2, np.float32)])
            x = _hidden(source.glu, expert, x[np.concatenate([tokens, others])]) * weights[:, None]
            rest = np.delete(x, np.flatnonzero(is_first), axis=0)
            moments = _steadied(rest.T @ rest, len(x), _DAMPING)
        else:
            x = x[tokens] * weights[:, None]
            rest, prior = x[~is_first], self._pooled(source.tap) * (_PRIOR_TOKENS * usual**2)
            moments = _steadied(rest.T @ rest + prior, len(x) + 2 * _PRIOR_TOKENS, _DAMPING)
        return _with_first(moments, x[: len(tokens)][is_first], _FIRST_SHARE * is_first.sum() / self._is_first.sum())

    def _stored(self, name: str) -> np.ndarray:
        return np.fromfile(self._folder / name, np.float32).reshape(self._tokens, -1)

    def _mean_moments(self, tap: str) -> np.ndarray:
        return self._read(tap).T @ self._read(tap) / np.float32(self._tokens)


def _hidden(glu: Op, expert: int, x: np.ndarray) -> np.ndarray:
    """The gated activations differ too little from SiLU's to matter here."""

    def product(matrix: Matrix) -> np.ndarray:
        y = x @ dequantize(matrix.slices[expert], matrix.format).T
        return y * (1 if matrix.scales is None else matrix.scales[expert]) + (
            0 if matrix.bias is None else matrix.bias[expert]
        )

    up, *gates = map(product, glu.matrices)
    return up * gates[0] * expit(gates[0]) if gates else np.square(np.maximum(up, 0))


def _with_first(moments: np.ndarray, first: np.ndarray, share: float) -> np.ndarray:
    """Adds the inputs at the start of each sequence, scaled to a share of all the others.

    Every token attends there, so an error reaches all of them alike; and there some inputs are a thousand times the
    usual. As they come, they would count for far too little in one matrix, and drown the rest in another.
    """
    if energy := np.square(first).sum():
        moments += first.T @ (first * np.float32(share * moments.trace() / energy))
    return moments


def _steadied(moments: np.ndarray, tokens: int, damping: float) -> np.ndarray:
    """With few tokens for the width, most correlations are chance, and feedback must not lean on them."""
    diagonal, doubt = moments.diagonal().copy(), 0.02 + len(moments) / (len(moments) + 8 * tokens)
    moments *= np.float32(1 - min(doubt, 1))
    np.fill_diagonal(moments, diagonal + damping * np.median(diagonal) + 1e-4 * diagonal.mean() + 1e-20)
    return moments
