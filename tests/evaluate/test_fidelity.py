import math

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from mindsd_kit import MindsdError
from mindsd_kit.evaluate.fidelity import psnr, ssim

WANG_2004 = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "data_range": 1}


def noisy_pair(shape, noise):
    random = np.random.default_rng(0)
    reference = random.random(shape).cumsum(axis=-2) % 1
    return (reference + noise * random.standard_normal(shape)).clip(0, 1), reference


@pytest.mark.parametrize("noise", [0.001, 0.05, 1.0])
@pytest.mark.parametrize("shape", [(11, 11, 1), (37, 20, 3), (2, 3, 16, 29, 4)])
def test_both_agree_with_scikit_image(shape, noise):
    result, reference = noisy_pair(shape, noise)
    frames = zip(result.reshape(-1, *shape[-3:]), reference.reshape(-1, *shape[-3:]), strict=True)
    expected = np.mean([structural_similarity(a, b, channel_axis=-1, **WANG_2004) for a, b in frames])
    assert ssim(result, reference) == pytest.approx(expected, abs=1e-12)
    assert psnr(result, reference) == pytest.approx(peak_signal_noise_ratio(reference, result, data_range=1), abs=1e-10)


def test_equal_pictures():
    _, picture = noisy_pair((16, 16, 3), 0)
    assert psnr(picture, picture) == math.inf
    assert ssim(picture, picture) == pytest.approx(1, abs=1e-12)


def test_tensors_and_flipped_arrays_are_taken():
    result, reference = noisy_pair((16, 16, 3), 0.1)
    for measure in (psnr, ssim):
        expected = pytest.approx(measure(result, reference), abs=1e-12)
        assert measure(torch.from_numpy(result).requires_grad_(), reference) == expected
        assert measure(result[::-1], reference[::-1]) == expected


@pytest.mark.parametrize(
    ("measure", "result", "reference", "message"),
    [
        (psnr, np.zeros((2, 3)), np.zeros((1, 3)), r"\[2, 3\].*\[1, 3\]"),
        (psnr, np.zeros((0, 3)), np.zeros((0, 3)), "non-empty"),
        (psnr, np.zeros(3, np.uint8), np.zeros(3), "from 0 to 1"),
        (ssim, np.zeros((3, 64, 64)), np.zeros((3, 64, 64)), "height, width, channels"),
    ],
)
def test_bad_input_is_refused(measure, result, reference, message):
    with pytest.raises(MindsdError, match=message):
        measure(result, reference)
