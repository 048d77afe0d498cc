"""A whole Wan 2.2 pipeline whose weights outweigh its activations, as a real one's do."""

import json
import math

import diffusers
import torch
import transformers

from tests.support import pipelines

BLOCKS = 6
SIZE = {"height": 32, "width": 48, "num_frames": 5}
MB = 10**6


def heavy_wan(experts=2, blocks=BLOCKS):
    """Each expert has 16 MB, the text encoder 12 MB, and the VAE almost nothing."""
    stock = pipelines.complete_wan()
    config = transformers.UMT5Config(
        vocab_size=8, d_model=pipelines.WIDTH, d_kv=8, d_ff=4000, num_layers=8, num_heads=2
    )
    settings = {**stock.transformer.config, "num_layers": blocks, "attention_head_dim": 128, "ffn_dim": 16}
    models = [diffusers.WanTransformer3DModel.from_config(settings).eval() for _ in range(experts)]
    parts = {**stock.components, "text_encoder": transformers.UMT5EncoderModel(config).eval()}
    parts |= dict(zip(("transformer", "transformer_2"), models, strict=False))
    pipe = diffusers.WanPipeline(**parts, boundary_ratio=0.8 if experts == 2 else None)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(pipe, **changes):
    arguments = {**SIZE, "num_inference_steps": 3, "guidance_scale": 1.0, "max_sequence_length": 8, "output_type": "pt"}
    return pipe("a cat", **arguments | changes, generator=torch.Generator().manual_seed(1)).frames


def lora_weights(model, seed=0):
    generator, found = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        if name.endswith("attn1.to_v"):
            found[f"transformer.{name}.lora_A.weight"] = torch.randn(2, module.in_features, generator=generator) / 4
            found[f"transformer.{name}.lora_B.weight"] = torch.randn(module.out_features, 2, generator=generator) / 4
    return found


def write_wan_a14b_configs(folder):
    """The index and configs of Wan 2.2 T2V A14B, at their real sizes, with no weights and no tokenizer."""
    text = {"vocab_size": 256_384, "d_model": 4096, "d_kv": 64, "d_ff": 10_240, "num_layers": 24, "num_heads": 64}
    transformers.UMT5Config(**text).save_pretrained(folder / "text_encoder")
    index = {"_class_name": "WanPipeline", "boundary_ratio": 0.875}
    index |= {"text_encoder": ["transformers", "UMT5EncoderModel"], "tokenizer": ["transformers", "T5TokenizerFast"]}
    with torch.device("meta"):
        expert, vae = diffusers.WanTransformer3DModel(), diffusers.AutoencoderKLWan()
    parts = {"transformer": expert, "transformer_2": expert, "vae": vae, "scheduler": pipelines.wan_scheduler()}
    for name, part in parts.items():
        part.save_config(folder / name)
        index[name] = ["diffusers", type(part).__name__]
    (folder / "model_index.json").write_text(json.dumps(index))
    return expert


def write_empty_fp8_file(path, model):
    """A ComfyUI file of scaled FP8 whose data is a hole, so that it takes no room on the disk."""
    header, end, layers = {}, 0, {}
    for name, tensor in model.state_dict().items():
        entries = {name: ("BF16", list(tensor.shape), 2)}
        if name.startswith("blocks.") and tensor.ndim == 2:
            entries = {name: ("F8_E4M3", list(tensor.shape), 1), f"{name}_scale": ("F32", [], 4)}
            layers[name.removesuffix(".weight")] = {"format": "float8_e4m3fn"}
        for key, (dtype, shape, size) in entries.items():
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size * math.prod(shape)]}
    header["__metadata__"] = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
