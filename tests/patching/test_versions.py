import diffusers
import pytest

from mindsd_kit import MindsdError, patch
from mindsd_kit.patching import versions
from tests.support import pipelines


@pytest.mark.parametrize(
    ("installed", "expected"), [("0.38.2", False), ("0.39.0.dev0", True), ("0.100.0", True), ("1.0.0", True)]
)
def test_versions_compare_as_numbers(installed, expected, monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", installed)
    assert versions.has_diffusers("0.39") == expected


def test_ulysses_on_an_old_diffusers_names_the_version_needed(monkeypatch):
    job = pipelines.wan()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(diffusers, "__version__", "0.36.0")
    with pytest.raises(MindsdError, match=r"needs diffusers 0\.39 or newer, not 0\.36\.0"):
        patch(job.pipe, ulysses=2)
    assert not job.model._forward_pre_hooks
