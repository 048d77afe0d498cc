import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from mindsd_kit import MindsdError
from mindsd_kit.loading.memory import disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's page tables")


def test_weights_on_disk_keep_their_values_and_give_their_memory_back(tmp_path):
    values = [torch.randn(2048, 4096), torch.randn(300, 70).bfloat16().T, torch.ones(3), torch.zeros(0)]
    tensors = [torch.nn.Parameter(x.clone()) for x in values]
    disk.move_to_disk(tensors)
    assert [disk.is_mapped(x) for x in tensors] == [True, True, False, False]
    assert list((tmp_path / "cache").iterdir()) == []
    assert all(map(torch.equal, tensors, values))
    before = psutil.Process().memory_info().shared
    disk.release(tensors)
    assert before - psutil.Process().memory_info().shared > 0.9 * values[0].nbytes
    assert all(map(torch.equal, tensors, values))


def test_a_checkpoints_own_file_is_used_and_no_change_is_lost(tmp_path):
    save_file({"weight": torch.ones(64, 1024)}, tmp_path / "model.safetensors")
    mapped, plain = load_file(tmp_path / "model.safetensors")["weight"], torch.ones(64, 1024)
    disk.move_to_disk([mapped])
    assert not (tmp_path / "cache").exists()
    mapped.data[40] += 1
    disk.release([mapped, plain])
    assert (mapped.sum(), plain.sum()) == (65 * 1024, 64 * 1024)


def test_a_folder_that_takes_no_file_is_named(tmp_path):
    (tmp_path / "cache").write_text("")
    weight = torch.ones(64, 1024)
    with pytest.raises(MindsdError, match=r"cannot be written to .*cache .*MINDSD_CACHE_DIR"):
        disk.move_to_disk([weight])
    assert weight.all()
