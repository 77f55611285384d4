"""The files that pymoe has put into the Hub client's cache, which other programs fill too."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pymoe.checkpoints.pooling import POOLING_FILE
from pymoe.errors import PymoeError
from pymoe.sources.names import files_under

#: The files of a repository that a conversion reads.
CHECKPOINT_FILE = re.compile(
    r"model[^/]*\.safetensors|(model\.safetensors\.index|(generation_|tokenizer_)?config|tokenizer|chat_template)\.json"
    r"|(additional_chat_templates/)?[^/]+\.jinja|vocab\.json|merges\.txt|tiktoken\.model|[^/]+\.tiktoken"
    rf"|(pre)?processor_config\.json|{POOLING_FILE}"
)


@dataclass(frozen=True)
class Downloads:
    """One repository's. They are listed in `folder`, its place in pymoe's own cache, so that they can be removed."""

    repository: str
    folder: Path

    def fetch(self, name: str) -> Path:
        """Download a file. One that another program had downloaded stays that program's."""
        import huggingface_hub

        known = [] if self._list.exists() else self.files()
        earlier = huggingface_hub.try_to_load_from_cache(self.repository, name)
        path = Path(huggingface_hub.hf_hub_download(self.repository, name))
        with suppress(OSError):  # `pymoe convert` works without a cache
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._list.open("ab") as file:
                for new in known if str(path) == earlier else [*known, path]:
                    file.write(os.fsencode(new.absolute()) + b"\0")
        return path

    def files(self) -> list[Path]:
        """Those that are still there."""
        if self._list.exists():
            listed = {Path(os.fsdecode(entry)) for entry in self._list.read_bytes().split(b"\0") if entry}
            return sorted(filter(Path.exists, listed))
        # Earlier releases kept no list, but each of their conversions came from the checkpoint.
        if not any(self.folder.glob("*/model.gguf")) or not (checkpoint := self.checkpoint()):
            return []
        return [checkpoint / name for name in sorted(files_under(checkpoint)) if CHECKPOINT_FILE.fullmatch(name)]

    def checkpoint(self) -> Path | None:
        """The folder of the repository's config.json, if that is still in the client's cache."""
        import huggingface_hub

        found = huggingface_hub.try_to_load_from_cache(self.repository, "config.json")
        return Path(found).parent if isinstance(found, str) else None

    @property
    def _list(self) -> Path:
        return self.folder / ".downloads"


def delete_downloads(files: Collection[Path]) -> None:
    """Delete them through the client, which keeps any contents that another revision or repository shares."""
    import huggingface_hub

    wanted = {file.parent.resolve() / file.name for file in files if file.exists()}
    for root in {parent.parent for file in wanted for parent in file.parents if parent.name.startswith("models--")}:
        cache = huggingface_hub.scan_cache_dir(root)
        held = (file for repository in cache.repos for revision in repository.revisions for file in revision.files)
        cache.delete_files(*(file for file in held if file.file_path in wanted)).execute()
    if left := sorted(filter(Path.exists, wanted)):
        raise PymoeError(f"the Hub client could not delete {left[0]}; delete it yourself, and then try again")
