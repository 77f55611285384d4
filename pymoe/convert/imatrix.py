"""llama.cpp's importance matrices: the mean square of each matrix's inputs, as GGUF or in the older form."""

import os
import struct
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from pymoe.checkpoints.weight import Weight
from pymoe.errors import InputError, ModelError
from pymoe.files.header import MAGIC, parse_header
from pymoe.kernels.rounding import Importance

#: An expert's own figures count as much as its layer's once it has seen this many tokens.
_PRIOR_TOKENS = 16
#: Matrices that read the same input, so that an entry for one serves all. Files fuse them, or keep them apart.
_SAME_INPUT = (
    ("attn_q", "attn_k", "attn_v", "attn_qkv"),
    *((f"ffn_gate{owner}", f"ffn_up{owner}", f"ffn_gate_up{owner}") for owner in ("", "_exps", "_shexp")),
)


class ImportanceFile:
    """Called with a tensor's name and the number of one of its matrices, it gives that matrix's importance."""

    def __init__(self, path: str | os.PathLike[str], weights: Mapping[str, Weight]) -> None:
        content = Path(path).read_bytes()
        try:
            entries = _gguf_entries(content) if content.startswith(MAGIC) else _old_entries(content)
        except (ModelError, KeyError, ValueError, struct.error) as error:
            raise InputError(f"{path} is not an importance matrix: {error}") from None
        self.path, self._squares = path, {}
        for name, weight in weights.items():
            if not (entry := next((entries[each] for each in _same_input(name) if each in entries), None)):
                continue
            sums, counts = entry
            # A matrix that is multiplied group by group has a row of sums for each group of its rows.
            matrices, rest = divmod(sums.size, weight.width)
            is_grouped = weight.count == 1 and matrices > 1 and weight.height % matrices == 0
            if rest or not (matrices == weight.count or is_grouped) or counts.size not in (1, matrices):
                raise InputError(f"{path} is for another model: it has {sums.size} values for {name} {weight.shape}")
            if not all(np.isfinite(each).all() and each.min() >= 0 for each in (sums, counts)):
                raise InputError(f"{path} is damaged: {name} has values that are negative or not finite")
            sums = sums.reshape(matrices, -1).astype(np.float64)
            counts = np.where(sums.any(1), counts, 0)[:, None]
            pooled = sums.sum(0) / max(counts.sum(), 1)
            prior = pooled.mean() if "ffn_down" in name else pooled  # each expert has its own hidden units
            self._squares[name] = ((sums + _PRIOR_TOKENS * prior) / (counts + _PRIOR_TOKENS)).astype(np.float32)
        if not self._squares:
            raise InputError(f"{path} is for another model: it names none of this one's tensors")

    def __call__(self, name: str, matrix: int) -> Importance | None:
        return Importance(self._squares[name][matrix]) if name in self._squares else None

    def grouped(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        """The weights, each divided into as many matrices as it has rows of sums here."""
        return {
            name: weight.divided(len(self._squares[name])) if name in self._squares else weight
            for name, weight in weights.items()
        }

    def warn_of_missing(self, names: Iterable[str]) -> None:
        """Name the kinds of layers' matrices, among `names`, that the file has no entry for."""
        missing = Counter(name.split(".", 2)[2] for name in names if name[:4] == "blk." and name not in self._squares)
        if missing:
            kinds = ", ".join(f"{kind} ({count})" for kind, count in missing.items())
            warnings.warn(f"{self.path} has no entries for {kinds}; their columns all count alike", stacklevel=2)


def _same_input(name: str) -> list[str]:
    """A tensor's name, and then those of the tensors that have its input."""
    block, _, kind = name.removesuffix(".weight").rpartition(".")
    others = (other for kinds in _SAME_INPUT if kind in kinds for other in kinds)
    return [name, *(f"{block}.{other}.weight" for other in others)]


def _gguf_entries(content: bytes) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    arrays = {e.name: np.frombuffer(content, "<f4", e.nbytes // 4, e.offset) for e in parse_header(content)[1]}
    names = (name.removesuffix(".in_sum2") for name in arrays if name.endswith(".in_sum2"))
    return {name: (arrays[f"{name}.in_sum2"], arrays[f"{name}.counts"]) for name in names}


def _old_entries(content: bytes) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A count; then for each a name, a number of chunks, and the mean squares times that number."""
    entries, at = {}, 4
    for _ in range(*struct.unpack_from("<I", content)):
        (length,) = struct.unpack_from("<I", content, at)
        name, chunks, size = struct.unpack_from(f"<{length}sII", content, at + 4)
        sums, at = np.frombuffer(content, "<f4", size, at + length + 12), at + length + 12 + 4 * size
        entries[name.decode()] = sums * _PRIOR_TOKENS, np.array([max(chunks, 1) * _PRIOR_TOKENS])
    return entries
