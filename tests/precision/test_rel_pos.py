import pytest
import torch
from transformers import SamVisionConfig
from transformers.models.sam.modeling_sam import SamVisionAttention

from mindsd_kit import MindsdError
from mindsd_kit.layers import RelPosAttention
from tests.support import oracle
from tests.support.allocations import LargestTensor


def pair(dtype=torch.float32, use_rel_pos=True):
    """Ours, and transformers' in float64 with the same weights."""
    config = SamVisionConfig(hidden_size=36, num_attention_heads=3, use_rel_pos=use_rel_pos)
    theirs = SamVisionAttention(config, window_size=7).to(dtype)
    for name, table in theirs.named_parameters():
        if "rel_pos" in name:
            torch.nn.init.normal_(table, std=0.5)
    ours = RelPosAttention(36, 3, use_rel_pos=use_rel_pos, input_size=(7, 7)).to(dtype)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [(7, 7), (5, 11), (1, 1), (23, 25), (2, 260)])
@torch.no_grad()
def test_equals_transformers(dtype, size):
    ours, theirs = pair(dtype)
    x = torch.randn(2, *size, 36).to(dtype)
    expected = theirs(x.double())[0]
    limit = 1e-5 if dtype == torch.float32 else 2 * oracle.error(theirs.to(dtype)(x)[0], expected)
    assert oracle.error(ours(x), expected) <= limit


@pytest.mark.parametrize("use_rel_pos", [True, False])
def test_gradients(use_rel_pos):
    ours, theirs = pair(use_rel_pos=use_rel_pos)
    x = torch.randn(2, 5, 9, 36)
    ours(x).square().sum().backward()
    theirs(x.double())[0].square().sum().backward()
    for name, parameter in ours.named_parameters():
        oracle.assert_matches(parameter.grad, theirs.get_parameter(name).grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gradients", [False, True])
def test_the_bias_is_never_built(dtype, gradients):
    ours, _ = pair(dtype)
    with torch.set_grad_enabled(gradients), LargestTensor() as largest:
        ours(torch.randn(1, 32, 32, 36).to(dtype))
    assert 0 < largest.elements < 1024 * 1024 / 3


def test_constructor():
    random = RelPosAttention(8, 2, qkv_bias=False, use_rel_pos=True, rel_pos_zero_init=False, input_size=(3, 5))
    assert (random.rel_pos_h.shape, random.rel_pos_w.shape, random.qkv.bias) == ((5, 4), (9, 4), None)
    assert random.rel_pos_h.any()
    assert not RelPosAttention(8, 2, use_rel_pos=True, input_size=(3, 5)).rel_pos_h.any()
    with pytest.raises(MindsdError, match="input_size"):
        RelPosAttention(8, 2, use_rel_pos=True)
    with pytest.raises(MindsdError, match="num_heads=3"):
        RelPosAttention(8, 3)
    with pytest.raises(MindsdError, match=r"\(B, H, W, 8\)"):
        random(torch.zeros(1, 8, 3, 5))
