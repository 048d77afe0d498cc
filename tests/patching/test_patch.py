import gc
import weakref

import pytest
import torch

import mindsd_kit
from mindsd_kit import MindsdError, patch, unpatch
from tests.support import oracle, pipelines

CALLS = pipelines.STEPS * 3


def test_sparsity_zero_matches_and_unpatch_restores_every_bit(job):
    model = job.pipe.transformer
    before, classes, attributes = job(), [type(m) for m in model.modules()], [set(vars(m)) for m in model.modules()]
    handle = patch(job.pipe, "rainfusion", sparsity=0)
    oracle.assert_matches(job(), before)
    assert (handle.report().sparse_calls, handle.report().backend, handle.report().work) == (CALLS, "cpu", 1)

    patch(job.pipe, "rainfusion")
    assert oracle.error(job(), before) > 1e-4
    unpatch(job.pipe)
    assert torch.equal(job(), before)
    assert [type(m) for m in model.modules()] == classes
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert not model._forward_pre_hooks


def test_dense_calls_are_bit_exact_and_warn_once(job, caplog):
    before = job()
    handle = patch(job.pipe, min_tokens=10**6)
    assert torch.equal(job(), before)
    assert ["min_tokens" in message for message in caplog.messages] == [True]
    assert handle.report().dense_calls == {"min_tokens": CALLS}


def test_handles(job):
    before = job()
    with patch(job.pipe) as first:
        second = patch(job.pipe, "rainfusion")
    job()
    assert (first.report().sparse_calls, second.report().sparse_calls) == (0, CALLS)
    second.remove()
    second.remove()
    unpatch(job.pipe)
    assert torch.equal(job(), before)


@pytest.mark.parametrize(
    "wrong", [{"sparsity": 80}, {"sparsty": 0.5}, {"rules": [{"model": "transformr", "sparsity": 0.5}]}]
)
def test_a_failed_patch_leaves_the_earlier_one(wrong):
    job = pipelines.wan()
    handle = patch(job.pipe, "rainfusion")
    with pytest.raises(MindsdError):
        patch(job.pipe, **wrong)
    job()
    assert handle.report().sparse_calls == CALLS


@pytest.mark.parametrize(("target", "message"), [(torch.nn.Linear(1, 1), "WanTransformer3DModel"), ("pipe", "not str")])
def test_unknown_targets(target, message):
    with pytest.raises(TypeError, match=message):
        patch(target)


def test_rules_select_an_expert():
    job = pipelines.wan(experts=2)
    handle = patch(job.pipe, "rainfusion", rules=[{"model": "transformer_2", "layers": "1-2", "method": "dense"}])
    job()
    late_steps = int((job.pipe.scheduler.timesteps < 800).sum())
    assert 0 < late_steps < pipelines.STEPS
    assert handle.report().dense_calls == {"method: dense": 2 * late_steps}
    assert handle.report().sparse_calls == CALLS - 2 * late_steps


def test_a_dropped_pipeline_is_freed_while_its_handle_lives():
    job = pipelines.wan()
    handle = patch(job.pipe, "rainfusion")
    job()
    model = weakref.ref(job.pipe.transformer)
    del job
    gc.collect()
    assert model() is None
    assert handle.report().sparse_calls == CALLS


@pytest.mark.full
@pytest.mark.parametrize("cache", [None, {"threshold": 0.1}])
def test_two_hundred_generations_at_changing_sizes_hold_no_more_memory(cache):
    job = pipelines.wan()
    patch(job.pipe, {"min_tokens": 0, "cache": cache})

    def held_after(heights):
        for height in heights:
            for width in range(10, 0, -1):
                job(height=16 * height, width=16 * width, num_frames=5, num_inference_steps=2)
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        return len(tensors), sum(x.numel() for x in tensors)

    early, late = held_after([20, 19, 18, 17, 16]), held_after(range(15, 0, -1))
    assert late[0] <= early[0]
    assert late[1] <= early[1]


def test_a_short_sequence_never_enters_our_code(monkeypatch):
    """The speed of that path is in `mindsd bench --only overhead`."""
    job = pipelines.wan()
    expected = job(height=64, width=64)
    handle = patch(job.pipe)
    monkeypatch.delattr("mindsd_kit.patching.sdpa_hook._ReplaceSdpa")
    assert torch.equal(job(height=64, width=64), expected)
    assert handle.report().dense_calls == {"min_tokens": CALLS}


@pytest.mark.parametrize(("rows", "columns"), [(31, 33), (32, 32), (25, 41), (41, 25)])
def test_token_counts_around_a_block_multiple_run_sparse(rows, columns):
    job = pipelines.wan()
    handle = patch(job.pipe, "rainfusion", min_tokens=1000)
    assert job(height=16 * rows, width=16 * columns, num_frames=1, num_inference_steps=1).isfinite().all()
    assert handle.report().sparse_calls == 3
    assert handle.report().work < 0.3


def test_a_patched_model_saves_as_a_stock_one(job, tmp_path):
    model = job.pipe.transformer
    patch(job.pipe)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_gradients_pass_through_a_patched_model():
    model = pipelines.wan_transformer()
    inputs = (torch.randn(1, 4, 2, 16, 16), torch.tensor([500.0]), torch.randn(1, 3, pipelines.WIDTH))
    weight = model.blocks[0].attn1.to_k.weight
    (expected,) = torch.autograd.grad(model(*inputs).sample.square().sum(), weight)
    handle = mindsd_kit.patch(model, {"sparsity": 0, "min_tokens": 0})
    oracle.assert_matches(torch.autograd.grad(model(*inputs).sample.square().sum(), weight)[0], expected)
    assert handle.report().sparse_calls == 3
