"""The adapters that a model was loaded with, and which of them a call gets."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from pymoe.errors import InputError, ModelError
from pymoe.files.config import Config
from pymoe.files.model_file import Tensor
from pymoe.graph.matrix import Factors
from pymoe.graph.values import Graph
from pymoe.kernels._runtime import Kind
from pymoe.models import ARCHITECTURES

#: One adapter, which every call uses; or several by name, of which a call uses the one that it names.
AdapterPaths: TypeAlias = Path | Mapping[str, Path] | None
#: What a call says: a name, False for the base model, or None for the default.
Lora: TypeAlias = str | bool | None
#: The keys of the default and of the base model. Any other key is a digest of an adapter's numbers.
DEFAULT, BASE = "", "base"
MOST_RANK = 4096


class Adapters:
    def __init__(self, paths: AdapterPaths, config: Config, tensors: Mapping[str, Tensor]) -> None:
        if paths and config.architecture not in ARCHITECTURES:
            paths = None  # the model itself is about to be refused
        self._paths = {paths.stem: paths} if isinstance(paths, Path) else dict(paths or {})
        #: For each, by the name of the matrix that they change.
        self.factors = [_read(path, config, tensors) for path in self._paths.values()]
        digests = list(map(_digest, self.factors))
        #: What the default stands for.
        self.default = digests[0] if isinstance(paths, Path) else BASE
        #: By key, the runtime's number.
        self.numbers = {BASE: 0} | {digest: number for number, digest in enumerate(digests, 1)}
        self.numbers[DEFAULT] = self.numbers[self.default]
        self._keys = dict(zip(self._paths, digests, strict=True))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._paths)

    def key(self, lora: Lora) -> str:
        """Equal for choices that compute alike. Stretches, and so prefixes and saved sessions, hold it."""
        if lora is not None and lora is not False and (not isinstance(lora, str) or lora not in self._keys):
            known = f"expected False or one of {', '.join(self._keys)}" if self._keys else "no adapter was loaded"
            raise InputError(f"lora is {lora!r:.60}; {known}")
        key = self.default if lora is None else self._keys[lora] if isinstance(lora, str) else BASE
        return DEFAULT if key == self.default else key

    def refuse_unapplied(self, graph: Graph) -> None:
        """Embeddings and the output head are also read outside a sequence's steps, so they take no adapter."""
        ops = (op for op in graph.ops if op.layer is not None and op.kind != Kind.EMBED)
        matrices = [matrix for op in ops for matrix in op.matrices if matrix.adapters]
        for number, (path, factors) in enumerate(zip(self._paths.values(), self.factors, strict=True)):
            # A factor beside FP8 weights would multiply the adapter's part too.
            applied = (matrix.adapters[number] for matrix in matrices if matrix.format.name != "F8_E4M3")
            if left := sorted(factors.keys() - {each.name for each in applied if each}):
                raise ModelError(f"{path} changes {left[0]}, which pymoe cannot adapt in this model")


def _read(path: Path, config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Factors]:
    from pymoe.adapters.gguf_file import read_gguf_adapter
    from pymoe.adapters.peft import read_peft_adapter

    found = read_peft_adapter(path, config, tensors) if path.is_dir() else read_gguf_adapter(path, config)
    drafting = tuple(f"blk.{block}." for block in range(config.layer_count, config.block_count))
    factors = {}
    for name, a, b in found:
        if name in factors or not 0 < a.shape[1] <= MOST_RANK:
            raise ModelError(f"{path} changes {name} twice, or with a rank that is not from 1 to {MOST_RANK}")
        if not (abs(a).max() < float("inf") and abs(b).max() < float("inf")):
            raise ModelError(f"{path} has NaN or infinity in its change to {name}")
        if name.endswith("ffn_gate_up_exps"):  # files differ in whether they keep the two together
            for part, half in zip(("gate", "up"), (b[:, : b.shape[1] // 2], b[:, b.shape[1] // 2 :]), strict=True):
                own = name.replace("gate_up", part)
                factors[own] = Factors(own, a.copy(), half.copy())
        elif not name.startswith(drafting):  # a draft head only guesses
            factors[name] = Factors(name, a.copy(), b.copy())
    if not factors:
        raise ModelError(f"{path} holds no LoRA weights")
    return factors


def _digest(factors: Mapping[str, Factors]) -> str:
    digest = hashlib.sha256()
    for name, a, b in map(factors.__getitem__, sorted(factors)):
        digest.update(repr((name, a.shape, b.shape)).encode())
        digest.update(a.data)
        digest.update(b.data)
    return digest.hexdigest()[:32]
