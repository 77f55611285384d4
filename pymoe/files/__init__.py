"""Reading and writing files: GGUF models, their metadata, and users' texts."""
