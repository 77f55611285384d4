"""Store what transformers computes, from the pixels on, for the small checkpoints of `seeing_models.py`.

    python tests/vision/make_references.py [case ...]

It needs the extra `torch`, and torchvision for Llama 4's processor.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from golden_checkpoints import read_safetensors
from seeing_models import CASES, REPLY, STORED, parts, write_checkpoint

GEMMA_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA_TOKENS |= {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}


def encoder_shapes(case, scratch):
    config = transformers.AutoConfig.from_pretrained(write_checkpoint(case, scratch / "bare", {}))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(scratch / "saved")
    tensors = read_safetensors(scratch / "saved" / "model.safetensors")
    return {name: shape for name, (_, shape, _) in tensors.items() if re.search("vision|visual|connector|modal", name)}


def processor_of(kind, folder, pixels):
    tokens = GEMMA_TOKENS if kind == "gemma4" else {}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens=tokens)
    if kind == "gemma4":
        others = transformers.Gemma4AudioFeatureExtractor(), transformers.Gemma4VideoProcessor()
        return transformers.Gemma4Processor(
            others[0], transformers.Gemma4ImageProcessorPil(**pixels), tokenizer, others[1]
        )
    if kind == "llama4":
        return transformers.Llama4Processor(transformers.Llama4ImageProcessor(**pixels), tokenizer, patch_size=4)
    if kind == "qwen":
        images = transformers.Qwen2VLImageProcessorPil(**pixels)
        return transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
    return transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**pixels), tokenizer, image_seq_len=4)


def make(case, scratch):
    shapes = encoder_shapes(case, scratch)
    folder = write_checkpoint(case, scratch / case, shapes)
    processor = processor_of(CASES[case][1], folder, CASES[case][3])
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts()]
    template = (folder / "chat_template.jinja").read_text()
    text = processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], chat_template=template, tokenize=False
    )
    images = [part for part in parts() if not isinstance(part, str)]
    inputs = processor(text=[text], images=[images], return_tensors="pt", add_special_tokens=False)
    prompt, reply = inputs["input_ids"][0].numpy(), torch.tensor([REPLY[:-1]])
    for name, more in {"input_ids": reply, "attention_mask": reply * 0 + 1, "mm_token_type_ids": reply * 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], more], 1)
    inputs["pixel_values"] = inputs["pixel_values"].float()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(**inputs).logits[0, -len(REPLY) :].numpy()
    STORED.mkdir(exist_ok=True)
    np.savez_compressed(STORED / f"{case}.npz", shapes=json.dumps(shapes), prompt=prompt, logits=logits)


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            make(case, Path(scratch))
