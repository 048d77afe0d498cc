"""`decode: fast` beside the stock decode, at the VAEs' real widths with random weights. See decoding.md."""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import diffusers
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mindsd_kit import vae as decoding
from mindsd_kit.config import Config
from mindsd_kit.meta_memory import peak_of
from mindsd_kit.parallel import groups
from mindsd_kit.vae.chunks import frames_per_latent, pixels_per_latent

_WAN_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_WAN_22 |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
_FLUX = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
_FLUX |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
VAES: dict[str, Callable[[], Any]] = {
    "wan": diffusers.AutoencoderKLWan,
    "wan-2.2": functools.partial(diffusers.AutoencoderKLWan, **_WAN_22),
    "qwen-image": diffusers.AutoencoderKLQwenImage,
    "hunyuan": diffusers.AutoencoderKLHunyuanVideo,
    "hunyuan-1.5": diffusers.AutoencoderKLHunyuanVideo15,
    "ltx": diffusers.AutoencoderKLLTXVideo,
    "cogvideox": diffusers.AutoencoderKLCogVideoX,
    "flux": functools.partial(diffusers.AutoencoderKL, **_FLUX),
}


class MultiplyAdds(TorchFunctionMode):
    total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (F.conv2d, F.conv3d, F.linear):
            self.total += result.numel() * math.prod(args[1].shape[1:])
        elif func is F.scaled_dot_product_attention:
            self.total += 2 * args[0].numel() * args[1].shape[-2]
        return result


def build(name: str, device: str) -> Any:
    """The encoder gets no weights, since it does not run."""
    with torch.device("meta"):
        vae = VAES[name]().eval().requires_grad_(False)
    torch.manual_seed(0)
    for part in (vae.decoder, getattr(vae, "post_quant_conv", None)):
        for weight in part.to_empty(device=device).parameters() if part and device != "meta" else ():
            fan_in = math.prod(weight.shape[1:])
            weight.uniform_(-1, 1).mul_(fan_in**-0.5) if fan_in > 1 else weight.uniform_(0.5, 1)
    return vae


def latents(vae: Any, size: str, device: str) -> torch.Tensor:
    frames, height, width = map(int, size.split("x"))
    is_video = type(vae).__name__ != "AutoencoderKL"
    length = [1 + (frames - 1) // frames_per_latent(vae)] * is_video
    channels, scale = vae.config.get("z_dim") or vae.config.latent_channels, pixels_per_latent(vae)
    return torch.randn(1, channels, *length, height // scale, width // scale, device=device)


def count(name: str, size: str) -> str:
    vae, cells = build(name, "meta"), []
    z = latents(vae, size, "meta")
    # HunyuanVideo 1.5 fills its mask a row at a time, which takes minutes on meta tensors.
    attention = diffusers.models.autoencoders.autoencoder_kl_hunyuanvideo15.HunyuanVideo15AttnBlock
    mask = staticmethod(lambda frames, area, dtype, device, **_: z.new_empty(1, frames * area, frames * area))

    def measure(decode: Callable[[], object]) -> None:
        counter = MultiplyAdds()
        peak = peak_of(functools.partial(_inside, counter, decode))
        cells.append(f"{counter.total / 1e12:.1f} T, {peak / 1e9:.1f} GB")

    with mock.patch.object(attention, "prepare_causal_attention_mask", mask):
        measure(lambda: vae.decode(z))
    decoding.install(vae, decoding.FastDecoder())
    measure(lambda: vae.decode(z))
    return " | ".join(cells)


def _inside(mode: TorchFunctionMode, run: Callable[[], object]) -> None:
    with mode:
        run()


def timed(first: Callable[[], Any], second: Callable[[], Any], repeats: int) -> str:
    """Interleaved. The PSNR is of the second's result against the first's, over pixels from -1 to 1."""
    seconds: list[list[float]] = [[], []]
    results = [None, None]
    for _ in range(repeats):
        for index, run in enumerate((first, second)):
            started = time.perf_counter()
            results[index] = run()
            seconds[index].append(time.perf_counter() - started)
    before, after = map(statistics.median, seconds)
    psnr = 10 * math.log10(4 / max(float(F.mse_loss(*results)), 1e-20))  # type: ignore[arg-type]
    return f"{before:.2f} s | {after:.2f} s | {before / after:.2f}× | {psnr:.0f} dB"


def time_fast(name: str, size: str, repeats: int) -> str:
    vae = build(name, "cpu")
    z, stock = latents(vae, size, "cpu"), vae.decode
    decoding.install(vae, decoding.FastDecoder())
    return timed(lambda: stock(z).sample, lambda: vae.decode(z).sample, repeats)


def time_ranks(name: str, size: str, repeats: int) -> str:
    """Each rank decodes alone, and then all together."""
    vae, decoder = build(name, "cpu"), decoding.FastDecoder()
    z, group = latents(vae, size, "cpu"), groups.peers_of(Config(ulysses=groups.world_size())).sequence
    assert group is not None, "run this under torchrun"
    decoder.ranks = decoding.DecodeRanks([group])
    decoding.install(vae, decoder)

    def alone() -> torch.Tensor | None:
        result = vae.decode(z).sample if group.rank == 0 else torch.zeros(())
        group.any(False)  # The others wait here, so that the first has the machine to itself.
        return result

    return timed(alone, lambda: torch.cat(list(decoding.decode_in_chunks(vae, z)), dim=2), repeats)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["count", "time", "ranks"])
    parser.add_argument("cases", nargs="+", metavar="VAE:FRAMESxHEIGHTxWIDTH", help=", ".join(VAES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for name, size in (case.split(":") for case in options.cases):
        study = {"time": time_fast, "ranks": time_ranks}.get(options.study)
        row = study(name, size, options.repeats) if study else count(name, size)
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            print(f"| {name} | {size} | {row} |", flush=True)


if __name__ == "__main__":
    main()
