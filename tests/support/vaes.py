"""A narrow VAE of each known kind, with the real ones' structure."""

import functools

import diffusers as d
import torch

from mindsd_kit import vae as decoding

_WAN = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [False, True]}
_BLOCKS = {"latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
_LTX = {"latent_channels": 4, "block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4, "patch_size": 2}
_LTX |= {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
_LTX |= dict.fromkeys(["spatio_temporal_scaling", "decoder_spatio_temporal_scaling"], (True, False, False, False))
_KL = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
BUILDERS = {
    "wan": lambda: d.AutoencoderKLWan(**_WAN, scale_factor_spatial=4),
    "wan_22": lambda: d.AutoencoderKLWan(
        **_WAN, is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=8
    ),
    "qwen_image": lambda: d.AutoencoderKLQwenImage(**_WAN),
    "hunyuan": lambda: d.AutoencoderKLHunyuanVideo(**_BLOCKS, block_out_channels=(4,) * 4),
    "hunyuan_15": lambda: d.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8,) * 3, layers_per_block=1, spatial_compression_ratio=4
    ),
    "ltx": lambda: d.AutoencoderKLLTXVideo(**_LTX, timestep_conditioning=True),
    "cogvideox": lambda: d.AutoencoderKLCogVideoX(**_BLOCKS, block_out_channels=(4,) * 4),
    "kl": lambda: d.AutoencoderKL(**_BLOCKS, **_KL, block_out_channels=(4, 8)),
}


def build(name, dtype=torch.float32):
    torch.manual_seed(0)
    vae = BUILDERS[name]().eval().requires_grad_(False)
    for weight in vae.parameters():  # Norms start as ones and zeros, which would hide a lost gain or shift.
        weight += 0.03 * torch.randn_like(weight)
    return torch.nn.Module.to(vae, dtype)


def inputs(name, frames, rows=5, columns=3, samples=1, dtype=torch.float32):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(1))
    samples = 1 if name == "hunyuan_15" else samples  # Its stock mask fails on a batch.
    z = draw(samples, 4, *[frames] * (name != "kl"), rows, columns).to(dtype)
    return (z, draw(samples).abs().to(dtype) / 20) if name == "ltx" else (z,)


def fast(vae, ranks=None):
    decoder = decoding.FastDecoder()
    decoder.ranks = ranks or decoder.ranks
    decoding.install(vae, decoder)
    return decoder


def psnr(result, expected):
    assert result.shape == expected.shape
    return float(10 * (4 / (result.double() - expected).square().mean()).log10())
