import numpy as np
import pytest
import torch

from benchmarks import train_demo as train
from mindsd_kit import MindsdError, patch
from mindsd_kit.demo.model import build_transformer
from mindsd_kit.demo.pipeline import WEIGHTS, load_demo_pipeline
from mindsd_kit.demo.vocabulary import COLOURS, DIRECTIONS, parse_prompt


@pytest.mark.parametrize(
    ("prompt", "words"),
    [
        ("A Red circle, moving LEFT.", ["red", "circle", "left"]),
        ("up, a blue square", ["blue", "square", "up"]),
        ("a triangle", [None, "triangle", None]),
    ],
)
def test_prompts(prompt, words):
    assert parse_prompt(prompt) == words


@pytest.mark.parametrize("prompt", ["a red cat", "", "red green blue", "红色"])
def test_other_prompts_get_the_vocabulary(prompt):
    with pytest.raises(MindsdError, match="shapes: circle, square, triangle"):
        parse_prompt(prompt)


def test_the_weights_are_small():
    assert WEIGHTS.stat().st_size < 5_000_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("colour", "shape", "direction"),
    [("red", "circle", "right"), pytest.param("yellow", "square", "up", marks=pytest.mark.full)],
)
@pytest.mark.usefixtures("short_sequences_are_sparse")
def test_the_prompted_shape_moves_steadily_through_the_sparse_kernel(colour, shape, direction):
    pipe = load_demo_pipeline()
    handle = patch(pipe)
    frames = pipe(f"a {colour} {shape} moving {direction}", generator=torch.Generator().manual_seed(0)).frames[0]
    assert handle.report().backend == "cpu"

    covered = np.linalg.norm(frames * 2 - 1 - COLOURS[colour], axis=3) < 0.6
    assert covered.sum(axis=(1, 2)) == pytest.approx(370, rel=0.25)  # the area that it was trained on
    centres = np.array([np.argwhere(frame).mean(axis=0)[::-1] for frame in covered])
    assert np.abs(np.diff(centres, axis=0) - 1.6 * np.array(DIRECTIONS[direction])).max() < 1.2


def test_the_training_loss_is_seeded_and_falls():
    def losses():
        torch.manual_seed(0)
        model = build_transformer()
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for _ in range(3):
            loss = train.clip_loss(model, frame_count=2, batch=1)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    first = list(losses())
    assert first == list(losses())
    assert first[-1] < first[0]
