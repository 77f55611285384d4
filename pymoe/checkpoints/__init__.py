"""Hugging Face checkpoints: their settings, their tensors, and the names that GGUF has for them."""
