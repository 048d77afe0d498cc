"""Real image attention, from DINOv2 looking at photographs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from mindsd_kit.errors import ArgumentError
from mindsd_kit.evaluate.quality.capture import Capture
from mindsd_kit.layout import Span, TokenLayout
from mindsd_kit.models.sdpa_call import SdpaCall
from mindsd_kit.subclass import Replace

VISION_MODEL = "facebook/dinov2-small"
PHOTO_SIDE = 896  # 64×64 patches
_PIXEL_MEAN, _PIXEL_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sample_photos() -> list[Image.Image]:
    from skimage import data

    return [Image.fromarray(photo) for photo in (data.astronaut(), data.rocket(), data.stereo_motorcycle()[0])]


def load_vision_model() -> Any:
    from transformers import AutoModel

    try:
        return AutoModel.from_pretrained(VISION_MODEL, attn_implementation="sdpa").eval()
    except OSError as error:
        raise ArgumentError(f"{VISION_MODEL} does not load; it is an 88 MB download from the hub: {error}") from None


def from_photos(model: Any, photos: Sequence[Image.Image], device: torch.device, dtype: torch.dtype) -> list[Capture]:
    """Every head. Each photograph gives a share of the layers."""
    model, side = model.to(device, dtype), PHOTO_SIDE // model.config.patch_size
    layout = TokenLayout((Span(1), Span.of_grid((1, side, side))))  # The class token stays exact, as text does.
    captures = []
    for index, photo in enumerate(photos):
        pixels = normalised(np.array(photo.resize((PHOTO_SIDE, PHOTO_SIDE), Image.Resampling.BICUBIC)))
        with Recorder() as recorder:
            model(pixels.permute(2, 0, 1)[None].to(device, dtype))
        for call in recorder.calls[index % len(recorder.calls) :: len(photos)]:
            captures.append(
                Capture(call.query, call.key, call.value, layout, call.scale or call.query.shape[3] ** -0.5)
            )
    return captures


def normalised(pixels: np.ndarray) -> torch.Tensor:
    """Uint8 `[..., 3]` as both models were trained to see it."""
    return (torch.tensor(pixels) / 255 - torch.tensor(_PIXEL_MEAN)) / torch.tensor(_PIXEL_DEVIATION)


class Recorder(Replace):
    def __init__(self) -> None:
        super().__init__(F.scaled_dot_product_attention)
        self.calls: list[SdpaCall] = []

    def replacement(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.calls.append(SdpaCall(*args, **kwargs))
        return F.scaled_dot_product_attention(*args, **kwargs)
