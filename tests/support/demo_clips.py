"""The demo model at a size that takes a few hundredths of a second."""

from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from mindsd_kit.demo.pipeline import load_demo_pipeline
from mindsd_kit.evaluate.runner import Runner
from mindsd_kit.sparse.engine import Engine

SMALL = {"height": 16, "width": 32, "num_frames": 12, "num_inference_steps": 3}
SMALL_FLAGS = ("--height", 16, "--width", 32, "--frames", 12, "--steps", 3)
LAYERS = 4
SPARSE = {"method": "rainfusion", "sparsity": 0.7, "min_tokens": 0}


def demo():
    pipe = load_demo_pipeline()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def count_work_as_time(monkeypatch, unit=1):
    """Replaces the clock of `compare` and `tune`: a dense self-attention call takes 1, and a sparse one 0.25."""
    now, settings, process = [0.0], Engine.settings, WanAttnProcessor.__call__

    def attention(processor, module, *args, **kwargs):
        now[0] += unit * (not module.is_cross_attention)
        return process(processor, module, *args, **kwargs)

    def refund(*args, **kwargs):
        chosen = settings(*args, **kwargs)
        now[0] -= 0.75 * unit * (chosen is not None)
        return chosen

    monkeypatch.setattr(WanAttnProcessor, "__call__", attention)
    monkeypatch.setattr(Engine, "settings", refund)
    monkeypatch.setattr(Runner, "clock", lambda _: now[0])
    return now
