"""The plan as the default of `Session`, and so of the commands."""

import logging

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mindsd_kit import MindsdError, Session, place
from mindsd_kit.loading.memory import disk, hardware, upstream
from mindsd_kit.loading.memory.placement import turn_of
from mindsd_kit.loading.memory.placer import Placer
from mindsd_kit.quantization import is_quantized
from tests.support.placed import MB, SIZE, heavy_wan, lora_weights

REQUEST = {**SIZE, "steps": 3, "guidance": 1, "max_sequence_length": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, pipe = tmp_path_factory.mktemp("wan"), heavy_wan()
    pipe.save_pretrained(folder, max_shard_size="5MB")
    save_file(lora_weights(pipe.transformer), folder / "style.safetensors")
    return folder


def frames(session, **changes):
    return session.generate("a cat", **REQUEST | changes).frames


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16"}, pytest.param({"quantize": "int8"}, marks=pytest.mark.full)]
)
def test_from_disk_gives_the_resident_result(folder, options):
    resident = Session(folder, "dense", device="cpu", **options)
    limited = Session(folder, "dense", device="cpu", memory="18MB" if "dtype" in options else "32MB", **options)
    for lora in ([], [folder / "style.safetensors"]):
        assert np.array_equal(frames(limited, lora=lora), frames(resident, lora=lora))
    assert upstream.accelerate_hook(resident.load().transformer) is None
    assert all(disk.is_mapped(block.attn1.to_q.weight) for block in limited.load().transformer_2.blocks)


def test_weights_load_straight_to_the_device_the_host_and_the_disk(folder, gpu, monkeypatch):
    wanted = frames(Session(folder, "dense", device="cpu", dtype="bfloat16"))
    monkeypatch.setattr(hardware, "host_memory", lambda: 20 * MB)
    with gpu:
        session = Session(folder, "dense", memory="9MB")
        assert np.array_equal(frames(session), wanted)
        pipe = session.load()
    on_disk = [
        disk.is_mapped(block.attn1.to_q.weight) for block in (*pipe.transformer.blocks, *pipe.transformer_2.blocks)
    ]
    assert 0 < sum(on_disk) < len(on_disk)
    assert (gpu.downloaded, gpu.peak["device"] < 9 * MB) == (0, True)


@pytest.mark.full
def test_quantize_stores_the_text_encoder_in_8_bits_only_if_it_is_too_large(folder):
    for memory, is_stored in (("20MB", True), ("40MB", False)):
        session = Session(folder, "dense", device="cpu", quantize="int8", memory=memory)
        frames(session)
        assert is_quantized(session.load().text_encoder) == is_stored


def running_out(gpu, is_due):
    failures = []

    def before_use(weight):
        if is_due(weight):
            failures.append(weight)
            raise torch.OutOfMemoryError("CUDA out of memory")

    gpu.before_use = before_use
    return failures


def test_out_of_memory_takes_one_step_down_and_says_so(gpu, caplog):
    wanted, pipe = frames(Session(heavy_wan(), "dense", device="cpu")), heavy_wan()
    weight = pipe.transformer_2.blocks[2].attn1.to_q.weight
    failures = running_out(gpu, lambda used: used is weight and gpu.held["device"] > 40 * MB)
    with gpu, caplog.at_level(logging.WARNING):
        session = Session(pipe, "dense", memory="60MB")
        assert all(np.array_equal(frames(session), wanted) for _ in range(2))
        assert len(failures) == 1
        assert "out of memory in transformer or transformer_2; trying once more, with " in caplog.text
        assert not pipe.vae.use_tiling

        failures = running_out(gpu, lambda used: used is weight)
        with pytest.raises(MindsdError, match="out of memory; try"):
            frames(session)
        assert len(failures) == 2


def test_a_decode_that_runs_out_is_done_in_tiles_for_that_size_only(gpu):
    pipe, large = heavy_wan(experts=1), {"height": 272, "width": 32, "num_frames": 1, "steps": 1}
    pipe.vae.tile_sample_min_height, pipe.vae.tile_sample_stride_height = 64, 48
    weight = pipe.vae.decoder.conv_out.weight
    running_out(gpu, lambda used: used is weight and not pipe.vae.use_tiling)
    with gpu:
        session = Session(pipe, "dense", memory="1GB")
        assert frames(session, **large).shape == (1, 272, 32, 3)
        assert pipe.vae.use_tiling
        running_out(gpu, lambda _: False)
        frames(session)
        assert not pipe.vae.use_tiling


def test_a_fast_decode_that_runs_out_is_not_blamed_on_the_denoiser(monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    blamed = []
    monkeypatch.setattr("mindsd_kit.vae.trials.half_precision", run_out)
    monkeypatch.setattr(Placer, "_step_down", lambda _, __, failed: blamed.extend(failed))
    with pytest.raises(MindsdError, match="out of memory"):
        frames(Session(heavy_wan(experts=1), "dense", decode="fast", device="cpu", memory="1GB"))
    assert blamed == ["vae"]


def test_a_limit_that_cannot_hold_is_refused_before_weights_load(folder, monkeypatch):
    monkeypatch.setattr("mindsd_kit.loading.weights.load_pipeline", None)
    with pytest.raises(MindsdError, match=r"48×32, 5 frames does not fit in 1.0 MB on cpu; give it [\d.]+ MB"):
        frames(Session(folder, device="cpu", memory="1MB"))


def test_a_later_session_plans_anew():
    pipe = heavy_wan(experts=1)
    with Session(pipe, "dense", memory="30MB") as session:
        first = frames(session)
    assert turn_of(pipe.transformer).stream is not None
    assert np.array_equal(frames(Session(pipe, "dense")), first)
    assert turn_of(pipe.transformer).stream is None


def test_a_pipeline_that_is_placed_already_stays_so():
    pipe = heavy_wan(experts=1)
    place(pipe, "cpu", "30MB", **SIZE)
    hook = upstream.accelerate_hook(pipe.transformer)
    assert upstream.accelerate_hook(Session(pipe, "dense").load().transformer) is hook
    pipe.enable_model_cpu_offload(device="cpu")
    assert type(pipe.transformer.blocks[0]).__call__ is torch.nn.Module.__call__
    with pytest.raises(MindsdError, match="--memory 1GB: the pipeline is moved or offloaded already"):
        Session(pipe, memory="1GB").load()
