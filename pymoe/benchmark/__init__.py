"""Measuring speed: ours, that of any llama-bench, and the limit that memory sets."""
