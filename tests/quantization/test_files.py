"""Quantised files, made and dequantised by ComfyUI's own package, and quantising while loading."""

import json
from pathlib import Path

import diffusers
import pytest
import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from safetensors.torch import load_file, save_file

from mindsd_kit import MindsdError, quantize
from mindsd_kit.loading import denoisers, models
from mindsd_kit.loading.load import load
from mindsd_kit.loading.resolve import resolve
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.loading.transformer_files import parse
from mindsd_kit.quantization import Linear8bit, spare_bytes
from mindsd_kit.quantization.formats import PREFIX, stored_weights
from mindsd_kit.quantization.rounding import Rounded
from tests.support import checkpoints, oracle

F32 = torch.float32
LAYER = "blocks.0.attn1.to_q"


def fp8(weight, dtype=torch.float8_e4m3fn):
    scale = weight.abs().max() / torch.finfo(dtype).max
    codes = kitchen.quantize_per_tensor_fp8(weight, scale, dtype)
    settings = {"format": str(dtype).removeprefix("torch.")}
    return settings, {"weight": codes, "weight_scale": scale}, kitchen.dequantize_per_tensor_fp8(codes, scale, F32)


def int8(weight, quantiser=kitchen.quantize_int8_tensorwise):
    codes, scale = quantiser(weight)
    tensors = {"weight": codes, "weight_scale": scale}
    return {"format": "int8_tensorwise"}, tensors, kitchen.dequantize_int8_simple(codes, scale)


def rotated(weight, group=16):
    codes, scale = kitchen.quantize_int8_convrot_weight(weight, group)
    settings = {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": group}}
    return (
        settings,
        {"weight": codes, "weight_scale": scale},
        kitchen.dequantize_int8_convrot_weight(codes, scale, group),
    )


def mxfp8(weight):
    codes, scale = kitchen.quantize_mxfp8(weight, pad_32x=True)
    tensors = {"weight": codes, "weight_scale": scale.view(torch.uint8)}
    return {"format": "mxfp8"}, tensors, kitchen.dequantize_mxfp8(codes, scale, F32)


def nvfp4(weight):
    whole, smoothing = weight.abs().max() / (448 * 6), torch.linspace(0.5, 2, weight.shape[1])
    codes, scale = kitchen.quantize_nvfp4(weight / smoothing, whole, pad_16x=True)
    tensors = {"weight": codes, "weight_scale": scale, "weight_scale_2": whole, "pre_quant_scale": smoothing}
    values = kitchen.dequantize_nvfp4(codes, whole, scale, F32)
    return {"format": "nvfp4"}, tensors, values[:, : weight.shape[1]] * smoothing


FORMATS = {
    "fp8": fp8,
    "e5m2": lambda weight: fp8(weight, torch.float8_e5m2),
    "int8": int8,
    "int8 by row": lambda weight: int8(weight, kitchen.quantize_int8_rowwise),
    "rotated": rotated,
    "mxfp8": mxfp8,
    "nvfp4": nvfp4,
}


def marker(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def quantised(weights, name, layout="header", prefix=""):
    """A file's tensors and metadata, and the weights that its maker reads from it."""
    tensors, listed, expected = dict(weights), {}, dict(weights)
    for key, weight in weights.items():
        if key.endswith(".weight") and weight.ndim == 2 and weight.shape[1] % 16 == 0:
            layer = key.removesuffix(".weight")
            listed[layer], parts, values = FORMATS[name](weight.float())
            expected[key] = values[: len(weight), : weight.shape[1]]
            if layout == "old":
                parts = {
                    "weight": parts["weight"],
                    "scale_weight": parts["weight_scale"],
                    "scale_input": torch.ones(()),
                }
                tensors["scaled_fp8"] = torch.zeros(0, dtype=parts["weight"].dtype)
            parts |= {"comfy_quant": marker(listed[layer])} if layout == "layer" else {}
            tensors |= {f"{layer}.{part}": x.contiguous() for part, x in parts.items()}
    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": listed})}
    return {prefix + key: x for key, x in tensors.items()}, metadata if layout == "header" else None, expected


def weight_of(layer):
    return layer.dequantize() if isinstance(layer, Linear8bit) else layer.weight


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    checkpoints.save("Wan 2.1 T2V", folder)
    return folder


@pytest.fixture(scope="module")
def weights(wan):
    return load_file(next((wan / "transformer").glob("*.safetensors")))


@pytest.fixture(scope="module")
def checkpoint(wan):
    return resolve(ModelSpec(model=str(wan))).checkpoint


@pytest.fixture
def file_of(checkpoint, tmp_path):
    def write(tensors, metadata=None):
        save_file(tensors, path := tmp_path / "model.safetensors", metadata)
        return parse([str(path)], checkpoint)[0]

    return write


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_of_several_tiles_equals_its_makers(name):
    torch.manual_seed(0)
    weight = torch.randn(261, 528) * torch.randn(261, 1).exp() * torch.randn(528).exp()
    tensors, metadata, expected = quantised({"a.weight": weight}, name)
    matrix = stored_weights(tensors, metadata)["a.weight"].without_padding(weight.shape)
    order = torch.randperm(261)[:200]
    for stored, rows in ((matrix, slice(None)), (matrix.select(order), order)):
        value = stored.read()
        value = value.widened(F32) if isinstance(value, Rounded) else value
        tolerance = {"rtol": 1e-5, "atol": 1e-4} if name == "rotated" else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(value, expected["a.weight"][rows], **tolerance)


@pytest.mark.parametrize("code_type", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_code_is_widened_as_torch_does(code_type):
    codes = torch.arange(-128, 128, dtype=torch.int8)
    codes, scale = codes[codes.view(code_type).float().isfinite()][None], torch.tensor([[0.37]])
    for dtype in (F32, torch.float16, torch.bfloat16):
        assert torch.equal(
            Rounded(codes, scale, code_type).widened(dtype), (codes.view(code_type).float() * scale).to(dtype)
        )


@pytest.mark.parametrize(
    ("name", "layout", "kind", "code_type"),
    [
        ("fp8", "old", None, torch.float8_e4m3fn),
        ("fp8", "layer", "fp8", torch.float8_e4m3fn),
        ("e5m2", "old", None, torch.float8_e5m2),
        ("fp8", "header", "int8", torch.int8),
        ("rotated", "layer", None, torch.int8),
        ("rotated", "header", "int8", torch.int8),
        ("mxfp8", "layer", None, None),
        ("nvfp4", "header", "int8", torch.int8),
    ],
)
def test_a_file_loads_and_its_header_tells_its_bytes(name, layout, kind, code_type, checkpoint, weights, file_of):
    tensors, metadata, expected = quantised(weights, name, layout, PREFIX)
    file = file_of(tensors, metadata)
    model = denoisers.load(checkpoint, "transformer", F32, file, kind)
    is_rounded_again = kind == "int8" and name != "rotated"
    for key, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            assert oracle.error(weight_of(layer), expected[f"{key}.weight"]) < (0.01 if is_rounded_again else 1e-6)
    layer, x = model.get_submodule(LAYER), torch.randn(5, 48)
    assert getattr(layer, "code_type", None) == code_type
    error = oracle.error(layer(x), x @ expected[f"{LAYER}.weight"].T + layer.bias)
    assert 1e-3 < error < 0.04 if kind else error < 1e-6
    empty = denoisers.skeleton(checkpoint, "transformer", F32, file, kind)
    forms = [{key: (x.shape, x.dtype) for key, x in each.state_dict().items()} for each in (empty, model)]
    assert forms[0] == forms[1]


def test_a_plain_cast_stays_in_8_bits_and_a_layer_may_ask_for_full_precision(checkpoint, weights, file_of):
    tensors = {key: x.to(torch.float8_e4m3fn) for key, x in weights.items()}
    asked = {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    tensors |= {f"{LAYER}.comfy_quant": marker(asked), f"{LAYER}.weight_scale": torch.ones(())}
    attention = denoisers.load(checkpoint, "transformer", F32, file_of(tensors), "fp8").blocks[0].attn1
    assert torch.equal(attention.to_k.dequantize(), tensors["blocks.0.attn1.to_k.weight"].float())
    assert (attention.to_q.multiplies_in_8_bits, attention.to_k.multiplies_in_8_bits) == (False, True)


@pytest.mark.parametrize("name", ["int8 by row", "nvfp4"])
def test_scales_follow_their_rows_through_a_converter(name):
    """FLUX's files fuse Q, K and V, and swap the halves of the last modulation."""
    sizes = {"time_in.in_layer": 256, "time_in.out_layer": 64, "vector_in.in_layer": 16, "vector_in.out_layer": 64}
    sizes = {key: (64, columns) for key, columns in (sizes | {"txt_in": 16, "img_in": 16}).items()}
    sizes |= {"final_layer.linear": (16, 64), "final_layer.adaLN_modulation.1": (128, 64)}
    block = {"mod.lin": (384, 64), "attn.qkv": (192, 64), "attn.proj": (64, 64), "mlp.0": (256, 64), "mlp.2": (64, 256)}
    sizes |= {f"double_blocks.0.{side}_{key}": size for side in ("img", "txt") for key, size in block.items()}
    sizes |= {"single_blocks.0.modulation.lin": (192, 64), "single_blocks.0.linear2": (64, 320)}
    sizes |= {"single_blocks.0.linear1": (7 * 3072, 16)}  # diffusers splits this one by FLUX's real width.
    original = {f"{key}.weight": torch.randn(size) * torch.rand(size[0], 1) for key, size in sizes.items()}
    original |= {f"{key}.bias": torch.randn(size[0]) for key, size in sizes.items()}
    norms = ["double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"]
    original |= {f"{key}.norm.{side}_norm.scale": torch.rand(32) for key in norms for side in ("query", "key")}
    tensors, metadata, values = quantised(original, name)
    expected = diffusers.loaders.single_file_utils.convert_flux_transformer_checkpoint_to_diffusers(values)
    config = {"num_layers": 1, "num_single_layers": 1}
    found = models.renamed(
        models.skeleton(diffusers.FluxTransformer2DModel, config, F32), stored_weights(tensors, metadata)
    )
    assert found.keys() == expected.keys()
    for key in (key for key in found if expected[key].ndim == 2):
        value = found[key].read()
        assert torch.equal(value.widened(F32) if isinstance(value, Rounded) else value, expected[key])


def changed(part, value):
    return lambda tensors: tensors.update({f"{LAYER}.{part}": value})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("int8", changed("comfy_quant", marker({"format": "convrot_w4a4"})), "the format 'convrot_w4a4'"),
        ("int8", changed("comfy_quant", marker({"format": ["int8"]})), "has the format"),
        ("int8", changed("comfy_quant", marker({"format": "float8_e4m3fn"})), "marked as float8_e4m3fn, but"),
        ("int8", changed("comfy_quant", marker({"convrot": True})), "cannot have convrot by 256"),
        ("int8", changed("comfy_quant", marker([])), "not a JSON object"),
        ("int8", changed("weight_zero_point", torch.ones(1)), "weight_zero_point, which is no part"),
        ("fp8", changed("weight_scale", torch.ones(3, 3)), r"its scales are weight_scale \[3, 3\]"),
        ("fp8", changed("weight", torch.ones(48, 48)), "its weight is torch.float32"),
        ("fp8", changed("comfy_quant", marker({"format": "mxfp8"})), "its scales are"),
        ("mxfp8", changed("comfy_quant", marker({"format": "float8_e4m3fn"})), "its scales are"),
        ("fp8", lambda tensors: tensors.pop(f"{LAYER}.weight_scale"), "its scales are none"),
        ("nvfp4", lambda tensors: tensors.pop(f"{LAYER}.weight_scale_2"), "its scales are"),
        ("nvfp4", lambda tensors: tensors.pop(f"{LAYER}.comfy_quant"), "no marker of their format"),
    ],
)
def test_a_mislabelled_file_is_refused_from_its_header(name, damage, message, weights, file_of):
    tensors = weights | quantised({f"{LAYER}.weight": weights[f"{LAYER}.weight"]}, name, "layer")[0]
    damage(tensors)
    with pytest.raises(MindsdError, match=message):
        file_of(tensors)


def test_damaged_files_are_refused(wan, checkpoint, weights, file_of):
    tensors, metadata, _ = quantised(weights, "fp8")
    with pytest.raises(MindsdError, match="_quantization_metadata is not a JSON object"):
        file_of(tensors, {"_quantization_metadata": "{"})
    file = file_of(tensors | {f"{LAYER}.weight_scale": torch.tensor(torch.nan)}, metadata)
    with pytest.raises(MindsdError, match=f"the scales of {LAYER} are not finite"):
        denoisers.load(checkpoint, "transformer", F32, file)
    cut = file.path.with_name("cut.safetensors")
    cut.write_bytes(file.path.read_bytes()[:-9])
    with pytest.raises(MindsdError, match="cut off"):
        resolve(ModelSpec(model=str(wan), transformer=[str(cut)]))


def test_a_lora_applies_on_top_of_a_file(wan, weights, file_of, tmp_path):
    tensors, metadata, expected = quantised(weights, "rotated")
    down, up, x = torch.randn(2, 48), torch.randn(48, 2) / 8, torch.randn(5, 48)
    lora = {f"transformer.{LAYER}.lora_A.weight": down, f"transformer.{LAYER}.lora_B.weight": up}
    save_file(lora, style := str(tmp_path / "style.safetensors"))
    spec = ModelSpec(model=str(wan), transformer=[str(file_of(tensors, metadata).path)], lora=[style])
    layer = load(resolve(spec)).pipeline.transformer.get_submodule(LAYER)
    assert layer.base_layer.weight.itemsize == 1
    oracle.assert_matches(layer(x), x @ (expected[f"{LAYER}.weight"] + up @ down).T + layer.bias)


def test_quantising_while_loading_equals_quantising_afterwards(wan, checkpoint, tmp_path):
    dtype, seen = torch.bfloat16, []
    expected = load(resolve(ModelSpec(model=str(wan), dtype="bfloat16"))).pipeline.transformer
    torch.testing.assert_close(
        denoisers.load(checkpoint, "transformer", dtype).state_dict(), expected.state_dict(), rtol=0, atol=0
    )
    quantize(expected, "int8")

    def loaded(name, block):
        assert isinstance(block.ffn.net[2], Linear8bit)
        assert not any(weight.is_meta for weight in block.parameters())
        seen.append(name)

    model = denoisers.load(checkpoint, "transformer", dtype, quantize="int8", loaded=loaded)
    assert seen == ["blocks.0", "blocks.1", "blocks.2"]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    empty = denoisers.skeleton(checkpoint, "transformer", dtype, quantize="int8")
    assert [x.nbytes for x in empty.parameters()] == [x.nbytes for x in model.parameters()]
    assert spare_bytes(empty) == 4 * empty.blocks[0].ffn.net[2].weight.numel()


@pytest.mark.parametrize("options", [{"max_shard_size": "100KB"}, {"safe_serialization": False}])
def test_sharded_and_pickled_folders_are_quantised_too(options, wan, tmp_path):
    for path in wan.iterdir():
        if path.name != "transformer":
            Path(tmp_path, path.name).symlink_to(path)
    diffusers.WanTransformer3DModel.from_pretrained(wan / "transformer").save_pretrained(
        tmp_path / "transformer", **options
    )
    resolved = resolve(ModelSpec(model=str(tmp_path), quantize="fp8"))
    assert (denoisers.load(resolved.checkpoint, "transformer", F32) is None) == ("safe_serialization" in options)
    assert isinstance(load(resolved).pipeline.transformer.get_submodule(LAYER), Linear8bit)
