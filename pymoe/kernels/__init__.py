"""The border to C: the choice of instruction set, encoding and decoding, and the runtime."""
