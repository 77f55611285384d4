"""Loading a model's tokenizer without its weights."""

import os

from pymoe.files.model_file import ModelFile
from pymoe.sources.paths import resolve
from pymoe.text.tokenizer import Tokenizer


def load_tokenizer(source: str | os.PathLike[str], progress: bool = False) -> Tokenizer:
    """The tokenizer of a model, or of a GGUF file that holds only a vocabulary."""
    return Tokenizer(ModelFile(resolve(source, progress)).metadata)
