import json
from types import SimpleNamespace

import pytest
import torch

from mindsd_kit import patch
from mindsd_kit.patching.features import stage_times
from tests.support import pipelines

CALL = {"num_inference_steps": 3, "num_frames": 1, "height": 16, "width": 16}


@pytest.fixture
def timed():
    """A pipeline, and a clock on which each prompt takes 1, each pass 10 and the decode 100."""
    pipe, now = pipelines.complete_wan(), [0]
    for model, seconds in ((pipe.text_encoder, 1), (pipe.transformer, 10), (pipe.vae.decoder, 100)):
        model.register_forward_hook(lambda *_, seconds=seconds: now.append(now[-1] + seconds))
    return pipe, lambda: now[-1]


def test_each_stage_gets_its_own_time(timed, monkeypatch):
    pipe, now = timed
    monkeypatch.setattr(stage_times._HostClock, "mark", lambda _: now())
    handle = patch(pipe, "dense")
    assert handle.report().seconds_by_stage is None
    for _ in range(2):
        pipe("a cat", **CALL)
        stored = json.loads(json.dumps(handle.report().to_dict()))
        assert stored["seconds_by_stage"] == {"encode": 2, "denoise": 60, "decode": 100}
    assert "encode 2.00 s, denoise 60.00 s, decode 100.00 s" in str(handle.report())
    with pytest.raises(ZeroDivisionError):
        pipe("a cat", **CALL, callback_on_step_end=lambda *_: 1 / 0)
    assert handle.report().seconds_by_stage is None


def test_a_decode_between_windows_counts_as_decoding(timed, monkeypatch):
    pipe, now = timed
    monkeypatch.setattr(stage_times._HostClock, "mark", lambda _: now())

    class Twice(type(pipe)):
        def __call__(self):
            for _ in range(2):
                super().__call__(prompt_embeds=torch.zeros(1, 4, pipelines.WIDTH), guidance_scale=1, **CALL)

    pipe.__class__ = Twice
    handle = patch(pipe, "dense")
    pipe()
    assert handle.report().seconds_by_stage == {"encode": 0, "denoise": 60, "decode": 200}


def test_an_accelerator_is_timed_by_events_and_only_the_report_waits(timed, monkeypatch):
    pipe, now = timed
    waits = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = now()

        def synchronize(self):
            waits.append(self)

        def elapsed_time(self, end):
            assert end in waits
            return 1000 * (end.at - self.at)

    module = SimpleNamespace(Event=Event, current_stream=lambda _: None, is_available=lambda: True)
    monkeypatch.setattr(stage_times, "torch", SimpleNamespace(cuda=module))
    monkeypatch.setattr(stage_times, "upstream", SimpleNamespace(device_of=lambda _: torch.device("cuda")))
    handle = patch(pipe, "dense")
    pipe("a cat", **CALL)
    assert waits == []
    assert handle.report().seconds_by_stage == {"encode": 2, "denoise": 60, "decode": 100}


def test_a_bare_model_has_no_stages():
    job = pipelines.wan()
    handle = patch(job.model, "dense")
    job(num_inference_steps=1, num_frames=1)
    assert handle.report().seconds_by_stage is None
