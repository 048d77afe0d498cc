"""What counting on meta tensors predicts."""

import diffusers
import pytest
import torch

from benchmarks import memory
from mindsd_kit import load_config
from mindsd_kit.loading.memory import activations
from mindsd_kit.loading.memory.workload import Workload
from mindsd_kit.meta_memory import peak_of
from tests.support import families, pipelines

_SIZES = [
    pytest.param(build, size, id=f"{build.__name__}-{index}", marks=[pytest.mark.full] * bool(index or number % 3))
    for number, (build, sizes) in enumerate(memory.CASES.items())
    for index, size in enumerate(sizes)
]
_COUNTED = ["wan_vace", "chrono_edit", "skyreels", "hunyuan_video", "hunyuan_video_15", "cogvideox_15", "ltx"]
_COUNTED += ["flux_2", "chroma", "qwen_image", "sd3"]
_ROUGH = ["mochi", "z_image", "kandinsky", "sdxl"]


@pytest.mark.parametrize(("build", "size"), _SIZES)
def test_a_pass_takes_what_was_predicted(build, size):
    predicted, measured = memory.predicted_and_measured(build, size)
    assert 0.95 * measured <= predicted <= 1.15 * measured


def test_wan_14b_agrees_with_an_h200():
    assert 0.95 <= memory.predicted_for_wan_14b() / (8163 << 20) <= 1.15


def test_only_what_is_alive_at_once_counts():
    def run():
        x = torch.empty(1000, device="meta")
        for _ in range(3):
            x = x[:, None].exp()[:, 0].add_(1)

    assert peak_of(run) == 8000


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) for name in _COUNTED + _ROUGH[1:]] + _ROUGH[:1]
)
def test_each_family_is_estimated_and_grows_with_the_size(name):
    job, _ = families.build(name)
    frames = job.arguments.get("num_frames", 1)
    small, large = (activations.latents_for(Workload(side, side, frames), None, torch.float32) for side in (128, 256))
    one, other = (activations.pass_peak(job.model, latents) for latents in (small, large))
    assert 0 < one.bytes < other.bytes
    assert one.is_counted == (name in _COUNTED)


def test_permutations_caches_and_loras_add_to_wan_14b():
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel()
    latents = activations.latents_for(Workload(720, 1280, 81), None, torch.bfloat16)

    def kept(config, is_sparse=False):
        return activations.kept_between_passes(model, latents, load_config(config), is_sparse)

    assert kept("balanced", True) - kept("dense") == 40 * 40 * 75_600 * 2 * 4
    assert kept({"cache": {"method": "first_block"}}) - kept("dense") >= 2 * 75_600 * 5120 * 2
    plain, with_lora = (activations.pass_peak(model, latents, has_lora=has).bytes for has in (False, True))
    assert with_lora > plain > 3 * activations.pass_peak(model, latents, ranks=8).bytes


def test_a_decode_needs_less_in_tiles_and_more_for_a_longer_clip():
    vae = pipelines.complete_wan().vae

    def peak(frames, is_tiled=False):
        whole = Workload(720, 1280, frames)
        decoded, beside = activations.tile_of(vae, whole) if is_tiled else (whole, 0)
        found = activations.decode_peak(vae, decoded)
        assert found.is_counted
        return found.bytes + beside

    assert peak(9) > peak(9, is_tiled=True) > 9 * 720 * 1280 * 3 * 4
    assert peak(9) > peak(1)
