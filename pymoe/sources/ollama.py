"""The models in Ollama's local store, which is only ever read."""

import os
import re
import warnings
from pathlib import Path

from pymoe.checkpoints.settings import read_json
from pymoe.errors import ModelError

PREFIX = "ollama:"
#: That of a user's own server, and that of the Linux service.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
#: What a name may leave out of host/namespace/model:tag.
_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(r"(?:https?://)?(?P<path>(?:[^/]+/){0,2}[^/:]+)(?::(?P<tag>[^/:]+))?")
_DIGEST = re.compile(r"sha256[:-](?P<hex>[0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."


def model_file(name: str) -> Path:
    """The GGUF file of the model that `ollama list` shows under that name."""
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    stores = [Path(store).expanduser() for store in ([chosen] if chosen else _STORES)]
    readable = [store for store in stores if os.access(store / "manifests", os.R_OK | os.X_OK)]
    if not readable:
        places = " or ".join(map(str, stores))
        raise ModelError(f"there is no Ollama store that may be read at {places}; OLLAMA_MODELS names another")
    manifests = {
        _short_name(*path.parts[-4:]): path
        for store in reversed(readable)
        for path in sorted(store.glob("manifests/*/*/*/*"))
        if path.is_file() and not path.name.startswith(".")
    }
    if match := _NAME.fullmatch(name.strip()):
        parts = match["path"].split("/")
        wanted = _short_name(*[_HOST, _NAMESPACE][: 3 - len(parts)], *parts, match["tag"] or _TAG)
        for known, manifest in manifests.items():
            if known.lower() == wanted.lower():
                return _weights(known, manifest)
    raise ModelError(f"Ollama has not pulled {name!r:.100}; it has {', '.join(sorted(manifests)) or 'no model'}")


def _short_name(*parts: str) -> str:
    """From host, namespace, model and tag."""
    return f"{'/'.join(parts[:3])}:{parts[3]}".removeprefix(f"{_HOST}/{_NAMESPACE}/").removeprefix(f"{_HOST}/")


def _weights(name: str, manifest: Path) -> Path:
    """The blob of the manifest's model layer."""
    listed = read_json(manifest).get("layers") or []
    if not isinstance(listed, list) or not all(isinstance(layer, dict) for layer in listed):
        raise ModelError(f"{manifest} is damaged; expected a list of layers")
    kinds = [str(layer.get("mediaType")).removeprefix(_LAYER) for layer in listed]
    if "adapter" in kinds:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which pymoe cannot apply")
    if kinds.count("model") != 1:
        found = "safetensors" if "tensor" in kinds else f"{kinds.count('model')} GGUF files"
        raise ModelError(f"Ollama keeps {name} as {found} on this machine; expected one GGUF file")
    if not (digest := _DIGEST.fullmatch(str(listed[kinds.index("model")].get("digest")))):
        raise ModelError(f"{manifest} is damaged; expected the SHA-256 digest of its model")
    if {"system", "messages"} & {*kinds}:
        warnings.warn(
            f"the Modelfile of {name} has a system prompt or messages; pymoe reads only its weights", stacklevel=2
        )
    blob = manifest.parents[4] / "blobs" / f"sha256-{digest['hex']}"
    if not blob.is_file():
        raise ModelError(f"Ollama's {name} lacks its weights, {blob}; run `ollama pull {name}`")
    return blob
