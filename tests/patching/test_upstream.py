"""A contract for each private name that the package relies on. When one fails, upstream has changed it."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path

import accelerate
import diffusers
import peft
import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

import mindsd_kit
from mindsd_kit import patch
from mindsd_kit import upstream as torch_upstream
from mindsd_kit.patching import upstream
from tests.support import families, pipelines


@pytest.mark.full
def test_the_package_imports_and_patches_without_the_private_modules():
    script = """if True:
        import sys
        from tests.support import pipelines
        job = pipelines.wan()
        for name in ("diffusers.hooks.context_parallel", "diffusers.models.attention_dispatch"):
            sys.modules[name] = None
        import mindsd_kit
        handle = mindsd_kit.patch(job.pipe, "rainfusion")
        job(num_inference_steps=1)
        assert handle.report().sparse_calls == 3
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_fake_tensors_are_told_apart_also_without_torchs_own_test(monkeypatch):
    with FakeTensorMode():
        fake = torch.empty(1)
    monkeypatch.setitem(sys.modules, "torch._subclasses.fake_tensor", None)
    for is_fake in (torch_upstream.is_fake, runpy.run_path(torch_upstream.__file__)["is_fake"]):
        assert (is_fake(fake), is_fake(torch.empty(1))) == (True, False)


def test_write_counts():
    x = torch.zeros(2)
    before = torch_upstream.write_count(x)
    x[:1].add_(1)
    assert torch_upstream.write_count(x) > before
    with torch.inference_mode():
        assert torch_upstream.write_count(torch.zeros(2)) is None


def test_a_reshaped_temporary_is_no_view_and_is_copied_only_without_torchs_operator(monkeypatch):
    x = torch.arange(6.0)
    shared = torch_upstream.reshaped(x, (2, 3))
    with monkeypatch.context() as renamed:
        renamed.setattr(torch.ops.aten, "_unsafe_view", None)
        copied = torch_upstream.reshaped(x, (2, 3))
    assert shared.data_ptr() == x.data_ptr() != copied.data_ptr()
    assert shared.tolist() == copied.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert shared._base is copied._base is None


def test_torchs_native_module():
    assert Path(torch_upstream.extension_file()).parent == Path(torch.__file__).parent


def test_the_progress_bars_settings():
    pipe = pipelines.wan().pipe
    pipe.set_progress_bar_config(leave=False)
    assert vars(pipe)[upstream.PROGRESS_BAR] == {"leave": False}


def test_a_split_under_another_name_does_not_read_as_none(monkeypatch):
    job, _ = families.build("wan")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert not upstream.may_be_split_unseen(job.model)
    monkeypatch.delattr(diffusers.ModelMixin, "_parallel_config")
    handle = patch(job.pipe, {"min_tokens": 0})
    job(num_inference_steps=1)
    assert handle.report().dense_calls == {upstream.SPLIT_UNSEEN: 3}


def test_compiled_calls():
    module, seen = torch.nn.Identity(), []
    assert upstream.uncompiled(torch.compile(module, backend="eager")) is module
    with upstream.around_calls(module, lambda call: seen.append(call())):
        module(7)
    assert (seen, upstream.compiled_call(module)) == ([7], None)
    module.compile(backend="eager")
    assert callable(upstream.compiled_call(module))


def test_attention_kernels():
    model = pipelines.wan_transformer()
    processor = model.blocks[0].attn1.processor
    assert (upstream.chosen_kernel(processor), upstream.has_chosen_kernel(processor)) == ("native", False)
    with diffusers.attention_backend("_native_math"):
        assert upstream.chosen_kernel(processor) == "_native_math"
    assert upstream.swap_kernel(processor, upstream.NATIVE_BACKEND) is None
    assert upstream.has_chosen_kernel(processor)
    assert upstream.NATIVE_BACKEND in upstream.attention_backends()
    q = torch.randn(1, 5, 2, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3).transpose(1, 2)
    torch.testing.assert_close(upstream.dispatch_attention(q, q, q, backend="_native_math"), expected)


def test_caches_and_hooks():
    model, config = pipelines.wan_transformer(), diffusers.FirstBlockCacheConfig()
    assert (upstream.cache_config(model), upstream.hooks_of(model.blocks[0])) == (None, None)
    assert not upstream.has_deciding_cache(model)
    model.enable_cache(config)
    assert upstream.has_deciding_cache(model)
    assert upstream.cache_config(model) is config
    assert upstream.hooks_of(model.blocks[0]).hooks


def test_cache_dit():
    from tests.patching.test_companions import cache_dit

    job, _ = families.build("wan")
    assert not upstream.has_cache_dit(job.pipe)
    cache_dit(job)
    assert upstream.has_cache_dit(job.pipe)


def test_offload():
    job, _ = families.build("wan")
    assert upstream.execution_device(job.model) is None
    job.pipe.enable_model_cpu_offload(device="cpu")
    assert torch.device(upstream.execution_device(job.model)).type == "cpu"


def test_an_offloaded_pipelines_device():
    pipe = pipelines.wan().pipe
    accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    assert (pipe.device.type, upstream.device_of(pipe).type) == ("meta", "cpu")


def test_adapter_settings():
    model = pipelines.wan_transformer()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=4, target_modules=["proj_out"]), "a")
    assert upstream.adapter_settings(model.proj_out) == [{"a": 2}, ["a"], False]


def test_group_offload(tmp_path):
    for path in (None, str(tmp_path)):
        model = pipelines.wan_transformer()
        model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=path)
        assert upstream.streams_weights(model) == bool(path)


def test_the_timesteps_that_a_pipeline_runs():
    job, _ = families.build("sdxl")
    job(num_inference_steps=5, denoising_end=0.6)
    assert upstream.timesteps_run(job.pipe, 5) == upstream.timesteps_planned(job.pipe) == 3


def test_transformers_recording_attentions():
    config = transformers.SamVisionConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, mlp_dim=16, output_channels=8
    )
    model, seen = transformers.SamVisionModel(config).eval(), []
    model.set_attn_implementation("eager")
    attention = model.vision_encoder.layers[0].attn
    attention.qkv.register_forward_hook(lambda *_: seen.append(upstream.is_recording_attentions(attention)))
    for asked in (False, True):
        model(torch.randn(1, 3, 32, 32), output_attentions=asked)
    assert seen == [False, True]


def test_split_plans():
    assert upstream.split_plan(pipelines.wan_transformer())["blocks.0"]["hidden_states"].split_dim == 1


def test_the_package_has_no_mocks_and_reads_no_bytecode():
    for file in Path(mindsd_kit.__file__).parent.glob("**/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = {getattr(node, field, None) for field in ("module", "name", "attr")}
            assert not names & {"unittest", "unittest.mock", "dis", "__code__", "co_names", "co_code"}, file


def test_private_names_stand_only_in_the_upstream_modules():
    files = [file for file in Path(mindsd_kit.__file__).parent.glob("**/*.py") if file.name != "upstream.py"]
    # Python documents the first six. The last is an old Triton's, on which the kernels' tests compile.
    used, ours = set(), {"_replace", "_asdict", "_fields", "_make", "_getframe", "_exit", "_reinterpret"}
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.Attribute):
            (ours if ast.unparse(node.value) in ("self", "cls") else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            ours.add(node.name)
    assert not {name for name in used - ours if name.startswith("_") and not name.startswith(("__", "_mindsd"))}
