"""Guessing the next tokens, so that one step can check several. A guess is kept only if the sampler draws it anyway."""
