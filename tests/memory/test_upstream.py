"""Contracts for the private names in loading/memory/upstream.py. test_place.py runs `weight_group` throughout."""

import diffusers
import pytest
import torch
import transformers

from mindsd_kit.loading.memory import upstream, weights
from mindsd_kit.meta_memory import peak_of
from tests.support import pipelines
from tests.support.pretend_gpu import DEVICE


def test_a_group_returns_its_buffers_to_their_own_host_memory(gpu):
    layer = torch.nn.BatchNorm1d(4)
    homes = [x.data_ptr() for x in weights.tensors_of(layer)]
    with gpu, torch.cuda.device(DEVICE):
        group = upstream.weight_group(weights.tensors_of(layer), DEVICE, torch.cuda.Stream())
        group.onload_()
        assert all(map(gpu.holds, weights.tensors_of(layer)))
        group.offload_()
    assert [x.data_ptr() for x in weights.tensors_of(layer)] == homes


def test_a_text_encoder_names_its_blocks():
    assert list(weights.blocks_by_name(pipelines.complete_wan().text_encoder)) == ["encoder.block.0"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_empty_models_get_the_types_of_loaded_ones(tmp_path, dtype):
    key = "dtype" if transformers.__version__ >= "5" else "torch_dtype"
    for model, argument in ((pipelines.wan_transformer(), "torch_dtype"), (pipelines.complete_wan().text_encoder, key)):
        model.save_pretrained(tmp_path / type(model).__name__)
        loaded = type(model).from_pretrained(tmp_path / type(model).__name__, **{argument: dtype})
        cast = weights.cast_empty(model, dtype)
        assert [x.dtype for x in cast.parameters()] == [x.dtype for x in loaded.parameters()]


def test_pipelines_name_what_is_never_offloaded():
    assert "safety_checker" in upstream.never_offloaded(diffusers.StableDiffusionPipeline)


def test_a_wrapper_tensor_is_as_large_as_what_it_holds():
    from torch.testing._internal.two_tensor import TwoTensor

    assert weights.sizes_of([TwoTensor(torch.ones(3), torch.ones(3)), torch.ones(5)]) == [12, 12, 20]


def test_a_meta_tensor_can_be_asked_for_its_value():
    assert peak_of(lambda: bool(torch.empty(1, device="meta"))) == 4
