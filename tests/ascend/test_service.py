"""Warm-up and `compat` on the pretend NPU."""

import pytest
import torch

from mindsd_kit import MindsdError, compat, patch
from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.kernels import first_use
from tests.support import oracle
from tests.support.ada_bsa import block_mask

SPARSE, DENSE = "npu_block_sparse_attention", "npu_fusion_attention"
FUSED = ("npu_rms_norm", "native_layer_norm", "npu_rotary_mul")
PLANNING = [f"Ascend's {name} kernel" for name in ("metric", "group", "rank", "select", "moments", "risk", "check")]


@pytest.mark.full
def test_warmup_checks_every_operator():
    pipe = load_demo_pipeline(torch.float16).to("npu")
    handle = patch(pipe, dense_first_steps=0, dense_first_layers=1, min_tokens=0, strict=True)
    handle.warmup()
    verdicts = dict(first_use._verdicts)
    assert {key[0]: verdict for key, verdict in verdicts.items()} == dict.fromkeys([SPARSE, DENSE, *FUSED, *PLANNING])
    pipe(num_frames=3, num_inference_steps=1, output_type="pt")
    assert (first_use._verdicts, handle.report().backend) == (verdicts, "npu")


def test_strict_covers_the_dense_operator(monkeypatch):
    monkeypatch.delattr(f"torch_npu.{DENSE}")
    pipe = load_demo_pipeline(torch.float16).to("npu")
    handle = patch(pipe, method="dense", strict=True)
    for run in (handle.warmup, lambda: pipe(num_frames=3, num_inference_steps=1, output_type="pt")):
        with pytest.raises(MindsdError, match=f"{DENSE}.*strict: false"):
            run()


@pytest.mark.parametrize("causal", [False, True])
def test_ada_bsa(causal, calls, caplog):
    qkv = oracle.random_qkv(2, 2, 700, size=64, dtype=torch.float16)
    settings = {"sparsity": 0.6, "cdf_threshold": 0.7}
    for _ in range(2):
        calls.clear()  # of the first-use checks
        out = compat.sparse_attention(*(x.to("npu") for x in qkv), is_causal=causal, sparse_type="ada_bsa", **settings)
    allowed = oracle.token_mask(block_mask(*qkv[:2], causal=causal, **settings), (128, 128), 700, 700)
    oracle.assert_matches(out.cpu(), oracle.attention(*qkv, allowed.tril() if causal else allowed)[0])
    assert (set(calls), caplog.messages) == ({SPARSE}, [])


def test_attention_forward(calls, caplog):
    qkv, allowed = oracle.random_qkv(2, 2, 70, size=64, dtype=torch.float16), torch.rand(70, 70) < 0.5
    out = compat.attention_forward(*(x.to("npu") for x in (*qkv, allowed)), head_first=True)
    oracle.assert_matches(out.cpu(), oracle.attention(*qkv, allowed)[0])
    assert (set(calls), caplog.messages) == ({DENSE}, [])


def test_their_eight_bits_are_refused_for_want_of_a_kernel():
    qkv = (x.to("npu") for x in oracle.random_qkv(1, 2, 256, size=64, dtype=torch.float16))
    with pytest.raises(MindsdError, match=r"precision='mix' cannot run.*no 8bit form.*'bf16'"):
        compat.sparse_attention(*qkv, sparse_type="rf_v3", latent_shape_q=(2, 8, 16), precision="mix")
