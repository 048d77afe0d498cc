"""Warm-up, `strict` and logging."""

import logging
import types
from dataclasses import replace
from unittest import mock

import accelerate
import pytest
import torch
import transformers

from mindsd_kit import MindsdError, SparseAttention, patch
from mindsd_kit.config.options import OPTION_READERS
from mindsd_kit.errors import FallbackError
from mindsd_kit.kernels import first_use, native
from mindsd_kit.kernels.attention import cpu
from mindsd_kit.kernels.attention.case import ragged_plans
from mindsd_kit.kernels.attention.kernels import ATTENTION
from mindsd_kit.layers import masks
from mindsd_kit.models import family_of
from mindsd_kit.patching.blocks import attention_shapes
from mindsd_kit.sparse.methods import table as methods
from tests.support import families, oracle

CONFIG = {"sparsity": 0.5, "min_tokens": 0}
SHAPE = {"heads": 2, "head_size": 16, "dtype": torch.float32, "device": "cpu"}


@pytest.fixture
def kernel(monkeypatch):
    """The CPU back end, made to need a first-use check, and recording what a compiler would specialise on."""
    backend = types.SimpleNamespace(variants=set(), spoil=lambda out: None)

    def attend(q, k, v, plan, scale, out, lse):
        backend.variants.add((q.dtype, q.shape[1], q.shape[3], plan.summary_size, plan.query_order is None))
        cpu.attend(q, k, v, plan, scale, out, lse)
        backend.spoil(out)

    record = replace(cpu.KERNELS[0], name="the test kernel", run=attend, case=ragged_plans)
    monkeypatch.setattr(ATTENTION, "kernels", [record])
    return backend


@pytest.fixture
def generator():
    """A registered method that draws from torch's global generator."""
    fn = mock.Mock(side_effect=lambda q, k, *, block_size, **_: oracle.random_blocks(q, k, block_size))
    with mock.patch.dict(OPTION_READERS), mock.patch.dict(methods.METHODS):
        masks.register("random", fn)
        yield fn


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("wan", "flux", "sd") else pytest.mark.full)
        for name in families.BUILDERS
        if name != "qwen_image_edit"  # it is slow
    ],
)
def test_after_warmup_a_request_meets_no_new_kernel_or_check(name, kernel):
    job, _ = families.build(name)
    handle = patch(job.pipe, CONFIG, strict=True)
    handle.warmup()
    variants, verdicts = set(kernel.variants), dict(first_use._verdicts)
    job(num_inference_steps=2)
    assert handle.report().sparse_calls > 0
    assert (kernel.variants, first_use._verdicts) == (variants, verdicts)


def test_warmup_leaves_the_report_the_step_and_the_generator_alone(generator):
    job, _ = families.build("wan")
    handle = patch(job.pipe, CONFIG, method="random", dense_first_steps=2)
    torch.manual_seed(0)
    expected, report = job(), handle.report()

    def warm_up(pipe, step, timestep, tensors):
        handle.warmup()
        return tensors

    torch.manual_seed(0)
    handle.warmup()
    assert handle.report() == report
    assert torch.equal(job(callback_on_step_end=warm_up), expected)
    assert handle.report() == report


def test_sparse_attention_warms_up_too(kernel):
    attention = SparseAttention({"dense_first_steps": 1, "min_tokens": 10**6})
    attention.set_step(0, 2)
    state, report = torch.get_rng_state(), attention.report()
    attention.warmup(heads=3, head_size=40, dtype=torch.float16, device="cpu")
    assert (torch.float16, 3, 40) in {variant[:3] for variant in kernel.variants}
    assert torch.equal(torch.get_rng_state(), state)
    assert attention.report() == report


def test_warmup_runs_the_methods_of_rules_once_and_only_for_their_model(generator, kernel):
    job, _ = families.build("wan_two_experts")
    patch(job.pipe, method="dense").warmup()
    assert not kernel.variants
    rules = [{"model": "transformer_2", "steps": step, "method": "random", "sparsity": step / 4} for step in range(3)]
    patch(job.pipe, {"method": "dense", "rules": rules}).warmup()
    assert generator.call_count == 2  # one model and one method, at an even and an odd length


def test_warmup_follows_the_dtype_and_autocast(kernel):
    job, _ = families.build("wan")
    handle = patch(job.model, CONFIG)
    with torch.autocast("cpu", torch.float16):
        handle.warmup()
    job.model.to(torch.bfloat16)
    handle.warmup()
    assert {variant[0] for variant in kernel.variants} == {torch.float16, torch.bfloat16}


@pytest.mark.parametrize(
    "offload",
    [
        lambda job, device: job.pipe.enable_model_cpu_offload(device=device),
        lambda job, device: job.pipe.enable_sequential_cpu_offload(device=device),
        lambda job, device: job.model.enable_group_offload(torch.device(device), offload_type="leaf_level"),
    ],
    ids=["model", "sequential", "group"],
)
def test_offloaded_models_warm_up_where_they_will_run(offload, kernel):
    job, _ = families.build("flux")
    offload(job, "cpu:1")  # No weight is there, so it stands in for an accelerator.
    assert [str(shape.device) for shape in attention_shapes(job.model, family_of(job.model))] == ["cpu:1"]

    job, _ = families.build("flux")
    handle = patch(job.pipe, CONFIG, strict=True)
    job()
    launched, kernel.variants = kernel.variants, set()
    first_use.forget()
    offload(job, "cpu")
    places = [weight.device for weight in job.model.parameters()]
    handle.warmup()
    assert kernel.variants >= launched
    assert [weight.device for weight in job.model.parameters()] == places


def test_warmup_needs_a_live_patch_on_a_diffusion_model():
    job, _ = families.build("wan")
    replaced, removed = patch(job.pipe), patch(job.pipe)
    removed.remove()
    encoder = transformers.SwinModel(transformers.SwinConfig(embed_dim=24, depths=[2], num_heads=[2]))
    for handle in (replaced, removed, patch(encoder)):
        with pytest.raises(MindsdError, match="warmup needs a patch that is in place"):
            handle.warmup()


@pytest.mark.parametrize("change", [{"heads": 0}, {"head_size": 6.5}, {"dtype": "float16"}, {"device": "gpu"}])
def test_bad_warmup_arguments(change):
    with pytest.raises(MindsdError, match=f"{next(iter(change))}="):
        SparseAttention().warmup(**{**SHAPE, **change})


def test_warmup_finds_a_faulty_kernel(kernel, caplog):
    kernel.spoil = lambda out: out.zero_()
    job, _ = families.build("wan")
    patch(job.pipe, CONFIG).warmup()
    assert "failed its first-use check" in caplog.text
    with pytest.raises(FallbackError, match="failed its first-use check"):
        patch(job.pipe, CONFIG, strict=True).warmup()


def _no_library(job, request):
    request.getfixturevalue("monkeypatch").setattr(native, "why_missing", lambda: "the library is missing")


def _wrong_kernel(job, request):
    request.getfixturevalue("kernel").spoil = lambda out: out.zero_()


def _kernel_that_fails_later(job, request):
    request.getfixturevalue("kernel").spoil = lambda out: out.shape[2] == 150 or 1 / 0  # 150 is the check's length


def _processor(attend):
    def processor(attn, hidden_states, *_, **__):
        q = attn.to_q(hidden_states).unflatten(2, (attn.heads, -1)).transpose(1, 2)
        return attend(q).transpose(1, 2).flatten(2)

    return lambda job, request: job.model.blocks[1].attn1.set_processor(processor)


def _sdpa(**options):
    return _processor(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q, **options))


def _opaque_processor(job, request):
    job.model.blocks[1].attn1.set_processor(lambda attn, x, *_, **__: torch.from_numpy(x.numpy()[:, ::-1].copy()))


def _offloaded_processor_without_linear(job, request):
    job.model.blocks[1].attn1.set_processor(lambda attn, x, *_, **__: (x @ x.mT).softmax(dim=2) @ x)
    accelerate.hooks.add_hook_to_module(job.model.blocks[1].attn1, accelerate.hooks.AlignDevicesHook("cpu"))


def _more_tokens(q):
    longer = torch.cat([q, q], dim=2)
    return torch.nn.functional.scaled_dot_product_attention(longer, longer, longer)[:, :, : q.shape[2]]


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (_no_library, "library is missing"),
        (_wrong_kernel, "first-use check"),
        (_kernel_that_fails_later, "ZeroDivisionError"),
        (_sdpa(is_causal=True), "causal"),
        (_sdpa(dropout_p=0.1), "dropout"),
        (_sdpa(attn_mask=torch.zeros(1, 1, 1, 1)), "a mask other than key padding"),
        (_processor(_more_tokens), "do not match the grid"),
        (_processor(lambda q: (q @ q.mT).softmax(dim=3) @ q), "no SDPA call"),
        (_opaque_processor, "no SDPA call"),
        (_offloaded_processor_without_linear, "no SDPA call"),
    ],
)
def test_strict_raises_on_each_fallback_that_is_otherwise_reported(cause, reason, request):
    job, _ = families.build("wan")
    cause(job, request)
    with patch(job.pipe, CONFIG, strict=True), pytest.raises(FallbackError, match=f"{reason}.*strict: false"):
        job()
    with patch(job.pipe, CONFIG) as handle:
        assert job().isfinite().all()
        assert reason in str(handle.report())


@pytest.mark.full
def test_strict_sees_a_processor_without_sdpa_under_torch_compile():
    job, _ = families.build("wan")
    _processor(lambda q: (q @ q.mT).softmax(dim=3) @ q)(job, None)
    job.model.compile_repeated_blocks(backend="aot_eager", fullgraph=True)
    with patch(job.pipe, CONFIG, strict=True), pytest.raises(FallbackError, match="no SDPA call"):
        job()
    with patch(job.pipe, CONFIG) as handle:
        job()
        assert handle.report().dense_calls == {"the attention processor made no SDPA call": 4}


@pytest.mark.parametrize(
    "asked",
    [
        {"method": "dense"},
        {"min_tokens": 10**6},
        {"dense_first_steps": "100%"},
        {"dense_last_steps": "100%"},
        {"dense_first_layers": "100%"},
        {"rules": [{"layers": "0%-100%", "method": "dense"}]},
    ],
)
def test_strict_allows_the_dense_calls_that_the_config_asks_for(asked):
    job, _ = families.build("wan")
    expected = job()
    with patch(job.pipe, {**CONFIG, **asked}, strict=True):
        assert torch.equal(job(), expected)


@pytest.mark.parametrize("level", [logging.NOTSET, logging.INFO])
def test_a_healthy_run_is_silent_unless_asked(level, caplog, capfd, recwarn):
    job, _ = families.build("wan")
    caplog.set_level(level, "mindsd_kit")
    with patch(job.pipe, CONFIG) as handle:
        handle.warmup()
        job()
        handle.report()
    assert {message.split()[0] for message in caplog.messages} >= ({"patched", "warmed"} if level else set())
    assert level or not caplog.records
    assert (capfd.readouterr(), list(recwarn)) == (("", ""), [])
    assert not logging.getLogger("mindsd_kit").handlers
