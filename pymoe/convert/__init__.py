"""From a Hugging Face checkpoint, or from a GGUF file, to a GGUF file of a chosen type."""
