"""`quantize` on whole models, and together with what diffusers and peft do to them."""

import copy
import functools
import gc

import diffusers
import peft
import pytest
import torch
import transformers

from mindsd_kit import MindsdError, patch, quantize
from mindsd_kit.loading import models
from mindsd_kit.quantization import Linear8bit, check_device, store_in_8_bits
from tests.patching.test_companions import group_offload, load_lora, model_offload
from tests.support import families, oracle

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="the models are meant to stay on the CPU")

CPU = torch.device("cpu")
LIMITS = {"int8": 0.02, "fp8": 0.06}  # of a model's output; one layer's rounding is about 0.01 and 0.04


def quantised(model):
    return {name for name, module in model.named_modules() if isinstance(module, Linear8bit)}


def first_call(name, dtype=torch.float32):
    """The family's model in that dtype, and a function that repeats its pipeline's first call of it."""
    job, _ = families.build(name)
    for weight in job.model.parameters():
        if weight.ndim == 2 and not weight.any():  # Kandinsky's gates start at zero, which would hide the blocks.
            torch.nn.init.normal_(weight, std=0.1)

    class Called(Exception):
        pass

    def stop(_, *inputs):
        raise Called(*inputs)

    with job.model.register_forward_pre_hook(stop, with_kwargs=True), pytest.raises(Called) as called:
        job()
    args, kwargs = called.value.args

    def cast(x):
        if isinstance(x, list):
            return [cast(each) for each in x]
        return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x

    @torch.no_grad()
    def run(model):
        out = model(*map(cast, args), **{key: cast(x) for key, x in kwargs.items()})
        return out if torch.is_tensor(out) else out[0][0]

    models.cast(job.model, dtype)
    return job.model, run


def wan():
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 16, "ffn_dim": 48, "num_layers": 2}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=16, **sizes).eval()


@torch.no_grad()
def run_wan(model, frames=3, words=9):
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    return model(draw(1, 4, frames, 8, 10), torch.tensor([500.0]), draw(1, words, 32))[0]


def check_family(name, kind, dtype):
    model, run = first_call(name, dtype)
    plain = run(model)
    quantize(model, kind)
    names = quantised(model)
    assert any("to_q" in x for x in names)
    assert any(part in x for x in names for part in ("ff", "mlp", "feed_forward"))
    assert not [x for x in names for part in ("norm", "mod.", "modulation", "embed") if part in x]
    assert "proj_out" not in names
    result = run(model)
    assert result.dtype == plain.dtype
    assert 0 < oracle.error(result, plain) < LIMITS[kind.lower()]


@pytest.mark.parametrize("name", ["hunyuan_video_15", "cosmos"])
def test_models_that_pad_their_text_with_zeros(name):
    check_family(name, "fp8", torch.bfloat16)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("name", families.BUILDERS)
def test_every_family(name, kind, dtype):
    check_family(name, kind, dtype)


@pytest.mark.parametrize("quantised_first", [True, False])
@pytest.mark.parametrize("change", [load_lora, model_offload, group_offload])
def test_with_loras_offload_and_a_patch(change, quantised_first):
    plain, _ = families.build("wan")
    change(plain)
    expected = plain(num_inference_steps=1)
    job, _ = families.build("wan")
    for action in [lambda job: quantize(job.pipe, "INT8"), change][:: 1 if quantised_first else -1]:
        action(job)
    patch(job.pipe, {"sparsity": 0, "min_tokens": 0, "strict": True})
    assert 1e-5 < oracle.error(job(num_inference_steps=1), expected) < 0.01
    if change is load_lora:
        assert not [name for name in quantised(job.model) if "lora_" in name]
        with pytest.raises(MindsdError, match="leave the LoRA unfused"):
            job.pipe.fuse_lora(lora_scale=0.5, safe_fusing=True)
        assert oracle.error(job(num_inference_steps=1), expected) < 0.01
        job.pipe.unload_lora_weights()
        unloaded = job(num_inference_steps=1)
        assert oracle.error(unloaded, families.build("wan")[0](num_inference_steps=1)) < 0.01
        assert oracle.error(unloaded, expected) > 0.01


def test_a_lora_that_was_fused_first_stays_fused():
    job, _ = families.build("wan")
    load_lora(job)
    job.pipe.fuse_lora()
    expected = job(num_inference_steps=1)
    quantize(job.pipe, "int8")
    with pytest.raises(MindsdError, match="fused before quantize"):
        job.pipe.unfuse_lora()
    assert oracle.error(job(num_inference_steps=1), expected) < 0.01


def test_dora_sees_the_weights_and_not_their_codes():
    plain, model = wan(), wan()
    quantize(model, "int8")
    for each in (plain, model):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=2, target_modules=["to_v"], use_dora=True, init_lora_weights=False))
    assert oracle.error(run_wan(model), run_wan(plain)) < 0.01 < oracle.error(run_wan(wan()), run_wan(plain))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_offload_casts_and_copies_keep_the_result(kind, tmp_path):
    from accelerate import cpu_offload

    model = wan()
    quantize(model, kind)
    expected = run_wan(model)
    on_disk, sequential, by_leaf = copy.deepcopy(model), copy.deepcopy(model), wan()
    on_disk.enable_group_offload(CPU, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    cpu_offload(sequential, CPU)
    by_leaf.enable_group_offload(CPU, offload_type="leaf_level")
    quantize(by_leaf, kind)
    for each in (on_disk, sequential, by_leaf):
        assert torch.equal(run_wan(each), expected)
    layer = model.blocks[0].ffn.net[2]
    weight = layer.dequantize()
    assert torch.equal(layer.half().dequantize(), weight)


@pytest.mark.parametrize(("name", "kind"), [("wan", "fp8"), ("flux", "int8"), ("cogvideox", "int8")])
def test_fused_projections_are_in_8_bits_too(name, kind):
    model, run = first_call(name)
    quantize(model, kind)
    expected, original = run(model), model
    model = copy.deepcopy(model)
    model.fuse_qkv_projections()
    assert [name for name in quantised(model) if "to_qkv" in name]
    assert not [name for name in quantised(original) if "to_qkv" in name]
    assert oracle.error(run(model), expected) < 1e-3
    model.unfuse_qkv_projections()
    assert torch.equal(run(model), expected)


def test_a_saved_pipeline_is_an_ordinary_one(tmp_path):
    job, _ = families.build("wan")
    quantize(job.pipe, "fp8")
    job.pipe.save_pretrained(tmp_path, variant="a")
    loaded = type(job.model).from_pretrained(tmp_path / "transformer", variant="a")
    layer = job.model.blocks[0].ffn.net[2]
    assert torch.equal(loaded.blocks[0].ffn.net[2].weight, layer.dequantize())
    assert layer.state_dict()["weight"].dtype == torch.int8


@pytest.mark.full
@pytest.mark.parametrize(("kind", "backend"), [("fp8", "aot_eager"), ("int8", "inductor")])
def test_one_graph_serves_every_length_and_the_model_can_be_offloaded(kind, backend, monkeypatch):
    torch.compiler.reset()
    model = wan()
    quantize(model, kind)
    expected = [run_wan(model), run_wan(model, 8, 64)]
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend, fullgraph=True))
    patch(model, "dense", compile=True)
    assert oracle.error(run_wan(model), expected[0]) < 5e-3
    gc.collect()
    model.to("cpu")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert oracle.error(run_wan(model, 8, 64), expected[1]) < 5e-3


@pytest.mark.parametrize(
    ("prepare", "kind", "message"),
    [
        (lambda model: None, "int4", "did you mean 'int8'"),
        (lambda model: None, None, "kind=None"),
        (lambda model: quantize(model, "fp8"), "int8", "quantised or sharded already"),
        (lambda model: model.to("meta"), "int8", "call quantize first"),
    ],
)
def test_refused_before_anything_changes(prepare, kind, message):
    job, _ = families.build("wan_two_experts")
    prepare(job.pipe.transformer_2)
    with pytest.raises(MindsdError, match=message):
        quantize(job.pipe, kind)
    assert not quantised(job.model)


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_worst_layers_stay_and_the_report_names_them(is_bare):
    job, _ = families.build("wan")
    job.model.blocks[1].attn1.to_v.weight.data[:, 3] *= 100
    rows = job.model.blocks[0].attn1.to_q.weight.detach().double()
    step = rows.abs().amax(1, keepdim=True) / 127
    error = oracle.error((rows / step).round() * step, rows)
    quantize(job.pipe, "int8")
    handle = patch(job.model if is_bare else job.pipe, "dense")
    job(num_inference_steps=1)
    (note,) = [note for note in handle.report().notes if "int8" in note]
    assert note.startswith("transformer: 29 linear layers are quantised to int8")
    assert f"rounding error is {error:.1%}" in note
    assert "left as they were: blocks.1.attn1.to_v (" in note
    assert "blocks.1.attn1.to_v" not in quantised(job.model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_text_encoder_is_stored_in_8_bits(dtype):
    torch.manual_seed(0)
    config = transformers.UMT5Config(vocab_size=16, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    encoder, ids = transformers.UMT5EncoderModel(config).to(dtype).eval(), torch.arange(9)[None]
    if dtype == torch.float16:  # as `from_pretrained` leaves it, against overflow
        encoder.encoder.block[0].layer[1].DenseReluDense.wo.float()
    expected = encoder(ids)[0]
    store_in_8_bits(encoder)
    assert len(quantised(encoder)) == 6 + (dtype == torch.bfloat16)
    assert encoder.dtype == dtype
    assert 0 < oracle.error(encoder(ids)[0], expected) < 0.03


def test_both_experts_change():
    job, _ = families.build("wan_two_experts")
    quantize(job.pipe, "int8")
    assert quantised(job.pipe.transformer_2) == quantised(job.model) != set()


@pytest.mark.parametrize(("kind", "refused", "taken"), [("fp8", (8, 6), (8, 9)), ("int8", (7, 5), (8, 0))])
def test_a_gpu_is_judged_by_its_compute_capability(kind, refused, taken, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (refused, taken)[device.index])
    check_device(kind, torch.device("cuda", 1))
    with pytest.raises(MindsdError, match="cannot run on cuda:0"):
        check_device(kind, torch.device("cuda", 0))
