"""Images: decoding them, and the vision encoders that turn them into a language model's tokens."""
