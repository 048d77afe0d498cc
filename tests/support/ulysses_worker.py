"""Run by torchrun: compares split pipelines with the same ones in one process. Arguments name the groups of cases."""

import copy
import functools
import sys
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch._dynamo.testing import CompileCounter

from mindsd_kit import MindsdError, patch, unpatch
from mindsd_kit.errors import OutOfMemoryError
from mindsd_kit.models import family_of, find_modules
from mindsd_kit.parallel import groups, plans
from mindsd_kit.quantization import quantize
from tests.patching import test_companions as companions
from tests.support import examples, families, oracle, pipelines

RANKS = groups.world_size()
CONFIG = {"sparsity": 0.7, "dense_first_steps": 1, "min_tokens": 0, "strict": True}
FIXED = {**CONFIG, "method": "window", "sparsity": 0.5}  # a plan that does not depend on the values
SPLIT, GUIDED = {"ulysses": RANKS}, {"ulysses": RANKS // 2, "guidance_parallel": True}
CACHES = [{"budget": 0.5}, {"method": "replay", "threshold": 0.5}, {"method": "first_block", "threshold": 0.5}]


def compare(job, keys=SPLIT, config=CONFIG, **call):
    call = {"num_inference_steps": 3, **call}
    plain = job(**call) if "cache" not in config or "method" not in config else None
    with patch(job.pipe, config) as handle:
        expected, alone = job(**call), handle.report()
    with patch(job.pipe, config, **keys) as handle:
        result, report = job(**call), handle.report()
    # Rounding may change an adaptive plan. Then the split run only has to be far closer to it than dense is.
    limit = 1e-5 if "method" in config else max(0.05 * oracle.error(plain, expected), 2e-6)
    assert (error := oracle.error(result, expected)) < limit, (error, limit, config)
    assert (report.sparse_calls, report.dense_calls) == (alone.sparse_calls, alone.dense_calls)
    assert (report.computed_steps, report.cached_steps) == (alone.computed_steps, alone.cached_steps)
    assert (report.work or 0) == pytest.approx(alone.work or 0, rel=0.02)
    assert [note for note in report.notes if note not in alone.notes and "compiled" not in note] == [
        f"covers {RANKS} ranks"
    ]
    everyones = [None] * RANKS
    dist.all_gather_object(everyones, result)
    assert all(torch.equal(each, result) for each in everyones)
    assert plain is None or torch.equal(job(**call), plain)
    return report


def build(name):
    """With four heads, so that four ranks have one each."""
    job = families.build(name)[0]
    for part, model in job.pipe.components.items():
        if family_of(model):
            wider = {"model_dim": 64} if name == "kandinsky" else {"num_attention_heads": 4}
            wider |= {"cross_attention_dim": 64} if name.startswith("ltx") else {}
            model = type(model).from_config({**model.config, **wider}).eval()
            for weight in model.parameters():  # Some gates start at zero, and attention would have no effect.
                if not weight.any():
                    torch.nn.init.normal_(weight, std=0.1)
            if name == "mochi":
                torch.nn.init.normal_(model.pos_frequencies)
            setattr(job.pipe, part, model)
    if (vae := getattr(job.pipe, "vae", None)) is not None:  # It would take most of the time, on the same pictures.
        encode, encoded = vae.encode, {}
        vae.encode = lambda x: encoded.get(key := x.numpy().tobytes()) or encoded.setdefault(key, encode(x))
    return job


def guided(name="wan"):
    job = build(name)
    negative = {
        f"negative_{key}": x.flip(1) if x.ndim == 3 else x
        for key, x in job.arguments.items()
        if key.startswith("prompt_")
    }
    job.arguments.update(negative)
    if name == "hunyuan_video_15":
        job.pipe.guider = diffusers.ClassifierFreeGuidance(guidance_scale=3.0)
    else:
        job.arguments["guidance_scale"] = 3.0
    return job


FAMILIES = [
    *("wan", "wan_i2v", "wan_vace", "wan_animate", "chrono_edit", "skyreels"),
    *("hunyuan_video", "hunyuan_video_15", "framepack", "cogvideox", "cogvideox_15"),
    *("ltx", "ltx_condition", "ltx_2", "minimax_h3", "kandinsky", "cosmos", "mochi"),
    *("flux", "flux_kontext", "flux_2", "qwen_image"),
]
ODD = {"height": 16 * 7, "width": 16 * 9, "latents": None}  # 189 tokens in three frames


def quick():
    yield lambda: compare(build("wan_two_experts"), **ODD, num_inference_steps=4)
    yield lambda: compare(build("wan_ti2v"), **ODD)
    yield lambda: compare(build("flux"), **ODD)  # odd text, and an odd picture
    yield lambda: compare(build("hunyuan_video_15"), **ODD)
    yield lambda: cached(guided(), GUIDED, CACHES[0])
    yield lambda: cached(build("wan"), SPLIT, CACHES[0])
    yield failing_together
    yield refusals


def example():
    """It ends the process group, so it comes last."""
    yield lambda: examples.run("several_devices", pipelines.complete_wan())


def every_family():
    for name in FAMILIES:
        yield functools.partial(family, name)
    for name in ("wan", "flux", "qwen_image"):
        yield functools.partial(plan_from_diffusers, name)
    yield token_replace
    yield whole_passes


def family(name):
    job = build(name)
    shares = []
    attention = find_modules(job.model, family_of(job.model).self_attention)[-1]
    attention.register_forward_hook(
        lambda _, x, out: shares.append((out[0] if isinstance(out, tuple) else out).shape[1])
    )
    compare(job)
    assert min(shares) < 0.7 * max(shares)
    compare(job, config=FIXED)
    if name not in ("wan_i2v", "chrono_edit", "cogvideox_15", "ltx_condition", "flux_kontext"):  # as their siblings
        cached(job, SPLIT, CACHES[0])
        if name != "kandinsky":
            cached(job, SPLIT, {**CACHES[2], "threshold": 1.0})
    if name in ("hunyuan_video", "mochi", "skyreels", "qwen_image"):
        compare(job, **ODD)


def plan_from_diffusers(name):
    """As for a family that a user has registered with `parallel=True`."""
    with mock.patch.dict(plans.PLANS, clear=True):
        compare(build(name))


def token_replace():
    job = build("hunyuan_video")
    config = {**job.model.config, "image_condition_type": "token_replace"}
    job.pipe.transformer = type(job.model).from_config(config).eval()
    compare(job, **ODD)


def whole_passes():
    job = build("skyreels_forcing")
    with patch(job.pipe, CONFIG, strict=False):
        expected = job()
    with patch(job.pipe, CONFIG, **SPLIT, strict=False) as handle:
        oracle.assert_matches(job(), expected)
        assert "enable_diffusion_forcing cannot be split" in str(handle.report())


def combinations():
    for cache in CACHES:
        yield functools.partial(cached, guided(), SPLIT, cache)
        yield functools.partial(cached, guided("wan_two_experts"), GUIDED, cache)
    for name in ("wan", "wan_ti2v", "wan_i2v", "wan_vace", "hunyuan_video_15"):
        yield functools.partial(compare, guided(name), GUIDED)
    yield guidance_that_stops
    for change in ("load_lora", "model_offload", "group_offload", "fuse_qkv", "attention_broadcast", "taylor_seer"):
        yield functools.partial(changed, getattr(companions, change))
    yield functools.partial(changed, lambda job: quantize(job.pipe, "int8"))
    yield lambda: compare(build("wan"), config={**CONFIG, "precision": "8bit", "backend": "reference"})
    yield lora_on_the_head
    yield compiled
    yield functools.partial(compiled, "hunyuan_video", graphs=2)
    yield users_own_compilation
    yield everything_at_once
    yield users_own_split


def cached(job, keys, cache):
    report = compare(job, keys, {**FIXED, "cache": cache}, num_inference_steps=12)
    assert report.cached_steps


def changed(change):
    job = build("wan")
    change(job)
    with patch(job.pipe, CONFIG):
        expected = job()
    with patch(job.pipe, CONFIG, **SPLIT):
        assert oracle.error(job(), expected) < 2e-4
        assert torch.equal(job(), job())


def lora_on_the_head():
    job = build("flux")
    head = job.model.proj_out
    weights = {"A": torch.randn(2, head.in_features) / 4, "B": torch.randn(head.out_features, 2) / 4}
    with patch(job.pipe, method="dense", **SPLIT):
        before = job()
        job.pipe.load_lora_weights({f"transformer.proj_out.lora_{side}.weight": x for side, x in weights.items()})
        result, copied = job(), copy.deepcopy(job)
    oracle.assert_matches(result, job())
    assert torch.equal(copied(), result)
    assert oracle.error(result, before) > 1e-3


def guidance_that_stops():
    def stop(pipe, step, *_):
        pipe._guidance_scale = 3.0 if step < 6 else 1.0
        return {}

    job, call = guided(), {"callback_on_step_end": stop, "num_inference_steps": 12}
    with patch(job.pipe, CONFIG, cache=CACHES[0]):
        expected = job(**call)
    with patch(job.pipe, CONFIG, cache=CACHES[0], **GUIDED) as handle:
        assert oracle.error(job(**call), expected) < 0.02  # The switch costs the groups one more computed step.
        assert "ran on both groups" in str(handle.report())


def compiled(name="wan", graphs=1):
    """One graph for each class of block, whether or not the tokens divide."""
    torch.compiler.reset()
    counter = CompileCounter()
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=counter, fullgraph=True)):
        job = build(name)
        compare(job, {**SPLIT, "compile": True}, {**FIXED, "cache": CACHES[0]}, num_inference_steps=12)
        compare(job, {**SPLIT, "compile": True}, **ODD)
    assert counter.frame_count == graphs, counter.frame_count


def users_own_compilation():
    torch.compiler.reset()
    plain, blocks, whole = build("wan"), build("wan"), build("wan")
    with patch(plain.pipe, FIXED):
        expected = plain()
    blocks.model.compile_repeated_blocks(fullgraph=True, backend="eager")
    whole.pipe.transformer = torch.compile(whole.model, backend="eager")
    for job in (blocks, whole):
        with patch(job.pipe, FIXED, **SPLIT) as handle:
            oracle.assert_matches(job(), expected)
            assert handle.report().notes == (f"covers {RANKS} ranks",)


def everything_at_once():
    job = guided()
    companions.load_lora(job)
    companions.model_offload(job)
    config, keys = {**CONFIG, "cache": CACHES[0], "max_error": 0.05}, GUIDED if RANKS > 2 else SPLIT
    backend = "inductor" if RANKS == 2 else "aot_eager"  # Inductor takes a minute on each rank.
    with mock.patch.object(torch, "compile", functools.partial(torch.compile, backend=backend)):
        compare(job, {**keys, "compile": True}, config, num_inference_steps=12)


def users_own_split():
    for job, text in ((build("wan"), 11), (build("qwen_image"), 8), (build("flux"), 8)):
        job.arguments.update({key: x[:, :text] for key, x in job.arguments.items() if key.startswith("prompt_embeds")})
        with patch(job.pipe, CONFIG, cache=CACHES[2]) as handle:
            expected, alone = job(), handle.report()
        with mock.patch.object(torch.accelerator, "device_count", return_value=1):
            job.model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=RANKS))
        handle = patch(job.pipe, CONFIG, cache=CACHES[2])
        assert oracle.error(job(), expected) < 1e-4
        assert (handle.report().sparse_calls, handle.report().notes) == (alone.sparse_calls, (f"covers {RANKS} ranks",))
        with pytest.raises(MindsdError, match="enable_parallelism was already called"):
            patch(job.pipe, **SPLIT)
    job.model.set_attn_processor(FluxAttnProcessor())
    with pytest.raises(MindsdError, match="load adapters first"):
        job()


def failing_together():
    for keys, failing, at in ((SPLIT, 1, 2), (GUIDED, 0, 1), (GUIDED, RANKS - 1, 3)):
        job, passes = guided(), []

        def fail(*_, failing=failing, at=at, passes=passes):
            passes.append(None)
            if dist.get_rank() == failing and len(passes) == at:
                raise OutOfMemoryError("no room")

        with patch(job.pipe, CONFIG, **keys):
            expected, peers = job(), groups.peers(keys["ulysses"], keys is GUIDED)
            job.model.blocks[1].register_forward_pre_hook(fail)
            with pytest.raises(OutOfMemoryError, match="no room"), peers.failing_together():
                job()
            with peers.failing_together():
                assert torch.equal(job(), expected)


def refusals():
    job = build("wan")
    patch(job.pipe, CONFIG, **SPLIT)
    with pytest.raises(MindsdError, match="got different `hidden_states`; give each the same"):
        job(latents=job.arguments["latents"] * (-1 if dist.get_rank() == 1 else 1))
    with patch(guidance := guided().pipe, **GUIDED), pytest.raises(MindsdError, match="different `encoder_hidden"):
        guidance(**{**job.arguments, "prompt_embeds": job.arguments["prompt_embeds"][:, dist.get_rank() == 1 :]})
    companions.first_block_cache(job)
    for action in (job, lambda: patch(job.pipe, **SPLIT), lambda: patch(job.pipe, guidance_parallel=True)):
        with pytest.raises(MindsdError, match="would let each rank skip other steps"):
            action()
    job.model.disable_cache()
    job.model.blocks[1].attn1.set_processor(lambda attn, x, *_: attn.to_v(x))
    with pytest.raises(MindsdError, match="layer 1 of transformer cannot be split"):
        job()
    unpatch(job.pipe)


if __name__ == "__main__":
    groups.start_processes()
    for name in sys.argv[1:]:
        for case in globals()[name]():
            print(case, file=sys.stderr)
            case()
    print("all compared")
