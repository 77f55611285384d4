"""From text to tokens and back: tokenizers, chat templates and reply parsers. Nothing here knows of tensors."""
