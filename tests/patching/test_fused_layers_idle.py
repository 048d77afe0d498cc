"""With torch_npu imported, the swaps are installed on any device. tests/ascend has them at work."""

import sys
from unittest import mock

import pytest
import torch

from mindsd_kit import patch
from mindsd_kit.patching import upstream
from mindsd_kit.patching.features.fused_layers import FusedLayers
from mindsd_kit.patching.patched_model import patched_model_of
from tests.support import families, oracle


@pytest.mark.full
@pytest.mark.parametrize("name", ["wan", "flux", "hunyuan_video"])
def test_blocks_still_compile_to_whole_graphs(name):
    job, _ = families.build(name)
    expected = job()
    with mock.patch.dict(sys.modules, torch_npu=None):
        patch(job.pipe, method="dense")
    assert patched_model_of(job.model).has(FusedLayers)
    job.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    oracle.assert_matches(job(), expected)


def test_forward_hooks_are_seen():
    module = torch.nn.Identity()
    assert not upstream.has_forward_hooks(module)
    module.register_forward_hook(print)
    assert upstream.has_forward_hooks(module)
