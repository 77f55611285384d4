"""Stand-ins for published GGUF files: the real header, and then a hole where the weights would be."""

import mmap
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
from huggingface_hub.utils import build_hf_headers, get_session

from pymoe.errors import ModelError
from pymoe.files.header import MAX_HEADER_BYTES, parse_header

_FIRST_BYTES = 1 << 18


def fetch_header(repository: str, name: str, path: Path) -> Path:
    """Its length is not stored anywhere, so ever more is fetched until the tensors start inside what there is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    url, have, size = huggingface_hub.hf_hub_url(repository, name), 0, 1
    with path.open("w+b") as file:
        while have < min(size, MAX_HEADER_BYTES):
            wanted = {"Range": f"bytes={have}-{max(2 * have, _FIRST_BYTES) - 1}"}
            response = get_session().get(url, headers=build_hf_headers() | wanted, timeout=60)
            response.raise_for_status()
            have = file.seek(have) + file.write(response.content)
            size = file.truncate(int(response.headers.get("Content-Range", f"/{have}").rpartition("/")[2]))
            with suppress(ModelError), mmap.mmap(file.fileno(), 0) as content:
                entries = parse_header(content)[1]
                if min((entry.offset for entry in entries), default=size) <= have:
                    # These are the only weights that are checked as a model is opened.
                    for entry in (entry for entry in entries if entry.name == "rope_freqs.weight"):
                        np.frombuffer(content, np.uint8, entry.nbytes, entry.offset)[:] = 0x3F
                    break
    return path
