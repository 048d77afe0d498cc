"""The GPU path as a whole: what a call costs, and that its planning is as good as the CPU's."""

import re
import statistics

import pytest
import torch

from mindsd_kit import patch
from mindsd_kit.cli import main
from mindsd_kit.evaluate.quality import capture
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.generation.pipeline_call import PipelineCall
from mindsd_kit.kernels import gpu
from tests.support.demo_clips import demo
from tests.support.gpu_calls import GRIDS, compile_calls, fresh_and_kept
from tests.support.offline import SHARED_MEMORY, in_compiling_process, oldest_triton

if why_not := gpu.why_missing():
    pytest.skip(why_not, allow_module_level=True)

CONFIGS = {
    "balanced": {},
    "8bit": {"precision": "8bit"},
    "no limit": {"max_error": None},
    "rainfusion": {"config": "rainfusion"},
    "limited rainfusion": {"config": "rainfusion", "max_error": 0.1},
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("grid", "batch", "heads", "padded_text"),
    [("480p", 1, 12, 0), ("720p", 1, 40, 0), ("720p", 8, 40, 0), ("720p", 2, 24, 256)],
)
def test_launches_and_memory(config, grid, batch, heads, padded_text):
    fresh, kept, qkv_bytes = fresh_and_kept(GRIDS[grid], batch, heads, padded_text=padded_text, **CONFIGS[config])
    assert "portable_attention" in kept.launches
    assert len(kept.launches) <= 40, kept.launches
    assert len(fresh.launches) <= 500
    assert max(fresh.peak_bytes, kept.peak_bytes) <= 1.3 * qkv_bytes


@pytest.mark.full
@pytest.mark.parametrize(
    ("architecture", "size", "dtype", "is_oldest"),
    [
        ("sm_90", 128, "bfloat16", False),
        ("sm_90", 128, "bfloat16", True),
        ("sm_89", 128, "float32", False),  # sm_89 has the least shared memory
        ("sm_89", 256, "float16", False),
        ("gfx942", 128, "bfloat16", False),
    ],
)
def test_planning_compiles_and_fits(architecture, size, dtype, is_oldest):
    folder = oldest_triton() if is_oldest else None
    kernels, compiled_again = in_compiling_process(compile_calls, architecture, size, dtype, triton_folder=folder)
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[architecture]] == []
    assert compiled_again == []


@pytest.mark.full
@pytest.mark.parametrize("max_error", [None, 0.1])
def test_a_whole_pipeline_is_as_close_to_dense_as_on_the_reference(device, max_error):
    def clip(pipe):
        sizes = {"height": 32, "width": 32, "num_frames": 8, "num_inference_steps": 4}
        return pipe(**sizes, generator=torch.Generator().manual_seed(0), output_type="pt").frames.cpu()

    # The interpreter is slow, so one layer is sparse: it orders, keeps its order, and orders again.
    config = {"max_error": max_error, "min_tokens": 0, "dense_first_layers": 3, "options": {"reuse_steps": 3}}
    dense, errors, work = clip(demo()), {}, {}
    for backend, place in (("triton", device), ("reference", "cpu")):
        pipe = demo().to(place)
        handle = patch(pipe, backend=backend, strict=True, **config)
        errors[backend] = float((clip(pipe) - dense).norm() / dense.norm())
        assert (handle.report().backend, handle.report().sparse_calls) == (backend, 3)
        work[backend] = handle.report().work
    assert work["triton"] == pytest.approx(work["reference"], rel=0.1)
    if max_error is None:
        assert errors["triton"] == pytest.approx(errors["reference"], rel=0.2)
    else:  # Each draws other rows and finds its own budgets, so either may land further within the limit.
        assert 0 < errors["triton"] <= 1.2 * errors["reference"]


@pytest.mark.full
def test_generate_runs_turbo_on_triton(device, tmp_path, capsys):
    config, clip = tmp_path / "triton.yaml", tmp_path / "clip.mp4"
    config.write_text(
        "extends: turbo\nbackend: triton\nprecision: 8bit\nmin_tokens: 0\nstrict: true\nmax_error: null\n"
    )
    sizes = ["--height=16", "--width=32", "--frames=10", "--steps=10"]
    with pytest.raises(SystemExit) as ended:
        main(["generate", *sizes, f"--device={device}", f"--config={config}", f"--output={clip}"])
    printed = "".join(capsys.readouterr())
    assert (ended.value.code, clip.exists()) == (0, True), printed
    assert all(re.search(line, printed) for line in (r"back end +triton", r"precision +8bit", r"cached steps +\d"))


@pytest.fixture(scope="module")
def captures():
    pipe = demo()
    call = PipelineCall.read(pipe, {"prompt": "a purple square moving up", "num_inference_steps": 2, "seed": 77})
    return capture.from_pipeline(Runner(pipe), [call])[1:2]


@pytest.mark.full
def test_triton_plans_as_well_as_the_cpu_on_captured_attention(captures, device):
    errors, work = {}, {}
    for backend, place in (("triton", device), ("cpu", "cpu")):
        settings = {"block_size": (128, 64), "backend": backend}
        plans = [each.to(place, torch.float32).plan("adaptive", 0.8, **settings).to("cpu") for each in captures]
        pairs = list(zip(captures, plans, strict=True))
        errors[backend] = statistics.mean(error for each, plan in pairs for error in each.errors(plan))
        work[backend] = statistics.mean(each.work(plan) for each, plan in pairs)
    assert errors["triton"] == pytest.approx(errors["cpu"], rel=0.1)
    assert work["triton"] == pytest.approx(work["cpu"], rel=0.1)
