"""The memory plan against measurements on a CPU. benchmarks/memory.md has the results.

python -m benchmarks.memory activations
python -m benchmarks.memory from-disk FOLDER
"""

import itertools
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from mindsd_kit.evaluate.wording import table
from mindsd_kit.loading.memory import activations
from mindsd_kit.loading.memory.workload import Workload

_WIDTH = {"num_attention_heads": 4, "attention_head_dim": 128}
_TEXT = 64
Case = tuple[Any, dict[str, Any]]  # a pipeline, and its call's arguments other than the size


def _pipeline(pipeline_class: Any, transformer: Any, *more: str, scheduler: Any = None) -> Any:
    absent = dict.fromkeys(["vae", "tokenizer", "text_encoder", *more])
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler()
    return pipeline_class(**absent, scheduler=scheduler, transformer=transformer.eval())


def wan() -> Case:
    model = diffusers.WanTransformer3DModel(**_WIDTH, num_layers=3, ffn_dim=1382, text_dim=_TEXT)
    return _pipeline(diffusers.WanPipeline, model), {"prompt_embeds": torch.randn(1, 512, _TEXT), "guidance_scale": 1}


def hunyuan_video() -> Case:
    layers = {"num_layers": 2, "num_single_layers": 2, "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(**_WIDTH, **layers, text_embed_dim=_TEXT)
    text = {"prompt_embeds": torch.randn(1, 256, _TEXT), "pooled_prompt_embeds": torch.randn(1, 768)}
    pipeline = _pipeline(diffusers.HunyuanVideoPipeline, model, "tokenizer_2", "text_encoder_2")
    return pipeline, {**text, "prompt_attention_mask": (torch.arange(256) < 40)[None]}


def cogvideox() -> Case:
    model = diffusers.CogVideoXTransformer3DModel(
        8, num_layers=2, text_embed_dim=_TEXT, use_rotary_positional_embeddings=True
    )
    text, negative = torch.randn(2, 1, 226, _TEXT)
    pipeline = _pipeline(diffusers.CogVideoXPipeline, model, scheduler=diffusers.CogVideoXDDIMScheduler())
    return pipeline, {"prompt_embeds": text, "negative_prompt_embeds": negative}


def flux() -> Case:
    model = diffusers.FluxTransformer2DModel(**_WIDTH, num_layers=2, num_single_layers=2, joint_attention_dim=_TEXT)
    text = {"prompt_embeds": torch.randn(1, 512, _TEXT), "pooled_prompt_embeds": torch.randn(1, 768)}
    return _pipeline(diffusers.FluxPipeline, model, "tokenizer_2", "text_encoder_2"), text


_CLIPS = [{"height": 176, "width": 272, "num_frames": 9}, {"height": 320, "width": 496, "num_frames": 17}]
CASES: dict[Callable[[], Case], list[dict[str, int]]] = {
    wan: _CLIPS,
    hunyuan_video: _CLIPS,
    cogvideox: _CLIPS,
    flux: [{"height": 368, "width": 400}, {"height": 768, "width": 1024}],
}


def predicted_and_measured(build: Callable[[], Case], size: dict[str, int]) -> tuple[int, int]:
    """The peak bytes of a pass. The measurement is the allocator's own, within a real call of the pipeline."""
    pipeline, arguments = build()
    model, arguments = pipeline.transformer, arguments | size
    latents = activations.latents_for(Workload.of(pipeline, arguments), None, model.dtype)
    predicted = activations.pass_peak(model, latents).bytes
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    model.register_forward_pre_hook(lambda *_: profiler.start())
    model.register_forward_hook(lambda *_: profiler.stop())
    pipeline.set_progress_bar_config(disable=True)
    pipeline(**arguments, num_inference_steps=1, output_type="latent")
    recorded: Any = profiler.profiler
    events: Any = (event for event in recorded.kineto_results.events() if event.name() == "[memory]")
    return predicted, max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def predicted_for_wan_14b() -> int:
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel()
    return activations.pass_peak(model, activations.latents_for(Workload(720, 1280, 81), None, torch.bfloat16)).bytes


def show_activations() -> None:
    rows = [["Family", "Size", "Predicted MiB", "Measured MiB", "Error"]]
    found = [(build.__name__, size, *predicted_and_measured(build, size)) for build in CASES for size in CASES[build]]
    found.append(("Wan 14B on an H200", {"": 720, "width": 1280, "frames": 81}, predicted_for_wan_14b(), 8163 << 20))
    for name, size, predicted, measured in found:
        amounts = (f"{amount / 2**20:.1f}" for amount in (predicted, measured))
        rows.append([name, "×".join(map(str, size.values())), *amounts, f"{predicted / measured - 1:+.1%}"])
    print(table(rows))


def write_wan_1_3b(folder: Path) -> int:
    """Wan 1.3B's denoiser and VAE, in float32 as its repository has them, with random weights. Returns their bytes."""
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
    vae, scheduler = diffusers.AutoencoderKLWan(), diffusers.FlowMatchEulerDiscreteScheduler()
    unused = transformers.UMT5Config(vocab_size=8, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    text = transformers.ByT5Tokenizer(), transformers.UMT5EncoderModel(unused)
    diffusers.WanPipeline(*text, vae, scheduler).save_pretrained(folder)
    model.save_config(folder / "transformer")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"transformer": ["diffusers", type(model).__name__]}))
    empty, files, noise = model.state_dict(), dict[str, str](), torch.randn(2**24) / 40
    for number, (_, names) in enumerate(itertools.groupby(empty, lambda name: name.split(".")[:2])):
        shard = {name: noise[number:][: empty[name].numel()].view(empty[name].shape).clone() for name in names}
        save_file(shard, folder / "transformer" / f"part-{number}.safetensors")
        files |= dict.fromkeys(shard, f"part-{number}.safetensors")
    shards = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "transformer" / "diffusion_pytorch_model.safetensors.index.json").write_text(shards)
    return sum(x.nbytes for x in (*empty.values(), *vae.parameters()))


_GENERATE = """
import hashlib, sys, torch, mindsd_kit
torch.manual_seed(0)
session = mindsd_kit.Session(sys.argv[1], device="cpu", memory=sys.argv[2] or None)
size = dict(height=32, width=48, frames=5, steps=2, guidance=1)
frames = session.generate(prompt_embeds=torch.randn(1, 16, 4096), **size).frames
peak = next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line)
print(int(peak) * 1024, hashlib.sha256(frames.tobytes()).hexdigest()[:16], frames.std())
"""


def show_from_disk(folder: Path) -> None:
    folder.mkdir()
    try:
        total, rows = write_wan_1_3b(folder), [["--memory", "Peak resident GB", "Share of the weights", "Frames' hash"]]
        for memory in ("", "2GB"):
            output = subprocess.check_output([sys.executable, "-c", _GENERATE, str(folder), memory], text=True)
            peak, digest, spread = output.split()[-3:]
            assert float(spread) > 0, "the frames are blank"
            rows.append([memory or "no limit", f"{int(peak) / 1e9:.2f}", f"{int(peak) / total:.0%}", digest])
        print(f"{total / 1e9:.2f} GB of weights\n{table(rows)}")
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    show_from_disk(Path(sys.argv[2])) if sys.argv[1:2] == ["from-disk"] else show_activations()
