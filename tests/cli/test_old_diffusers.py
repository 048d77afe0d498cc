import json
from pathlib import Path

import diffusers
import pytest

from tests.support import pipelines


def test_a_pipeline_from_a_newer_diffusers(mindsd):
    Path("model_index.json").write_text(json.dumps({"_class_name": "FuturePipeline"}))
    result = mindsd("generate", "--model", ".", "--prompt", "a cat")
    assert result.code == 2
    assert f"FuturePipeline, which diffusers {diffusers.__version__} does not have" in result.err


def test_ulysses_is_refused_before_weights_load(mindsd, monkeypatch):
    pipelines.complete_wan().save_pretrained("wan")
    monkeypatch.setattr("mindsd_kit.generation.session.load", lambda *_: pytest.fail("loaded a model"))
    monkeypatch.setattr("mindsd_kit.parallel.groups.world_size", lambda: 2)
    monkeypatch.setattr(diffusers, "__version__", "0.36.0")
    result = mindsd("generate", "--model", "wan", "--prompt", "a", "--ulysses", 2)
    assert result.code == 2
    assert "needs diffusers 0.39" in result.err
