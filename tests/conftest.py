import os

import pytest
import torch
from hypothesis import settings

pytest_plugins = ["tests.support.devices"]

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """The user's profile of the device must neither change the tests nor be changed by them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINDSD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    from mindsd_kit.kernels import first_use
    from mindsd_kit.kernels.dispatch import announce_fallback

    torch.manual_seed(0)
    announce_fallback.cache_clear()
    first_use.forget()


@pytest.fixture
def short_sequences_are_sparse(monkeypatch):
    """For tests whose models have some 1,300 tokens, which stay dense under the shipped default."""
    monkeypatch.setattr("mindsd_kit.kernels.attention.cpu.MIN_ADAPTIVE_TOKENS", 1024)
