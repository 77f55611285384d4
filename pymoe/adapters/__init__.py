"""LoRA adapters: reading them, and choosing among them."""
