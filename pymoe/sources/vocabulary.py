"""Loading a model's tokenizer without its weights."""

import os

from pymoe.files.model_file import ModelFile
from pymoe.models import config_of
from pymoe.sources.paths import resolve
from pymoe.text.tokenizer import Tokenizer


def load_tokenizer(source: str | os.PathLike[str], progress: bool = False) -> Tokenizer:
    """The tokenizer of a model, or of a GGUF file that holds only a vocabulary."""
    file = ModelFile(resolve(source, progress))
    return Tokenizer(config_of(file.metadata, file.tensors).metadata if file.tensors else file.metadata)
