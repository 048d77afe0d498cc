"""What a recipe is. The table is in recipes.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mindsd_kit.loading.checkpoint import Checkpoint
from mindsd_kit.loading.spec import MAX_FRAMES


@dataclass(frozen=True)
class Recipe:
    """What a checkpoint's makers recommend. None leaves a setting to the pipeline, and a flag overrides each.

    Attributes:
        pipelines: the classes that an index may name, as patterns that `|` separates.
        when: tells this checkpoint from others of those classes.
        size: width and height. With an image or a video, this is the area, and their aspect ratio is kept.
        arguments: more of the call. Those that are about guidance give way to a guidance that the user sets.
        multiple: what the sides must be divisible by.
        both_sides: the pipeline takes a height only with a width.
        lengths: the numbers of frames that the pipeline takes.
        remade_lengths: those that a video is cut to, where the pipeline remakes it.
        crops: the model accepts only one size, so an image is cropped to it.
        dtypes: by component, or "default". A half type holds only on an accelerator with `--dtype auto`.
        tokenizer: the class to load `tokenizer` with, in place of the index's.
        tiling: the VAE runs out of memory at this size unless it works in tiles.
        with_image, with_video: the class that takes that input, on the same weights.
        needs: packages that we do not depend on.
        unused: components that no command can reach, and that are never downloaded.
    """

    name: str | None = None
    pipelines: str = ""
    when: Callable[[Checkpoint], object] = lambda _: True
    size: tuple[int, int] | None = None
    frames: int | None = None
    steps: int | None = None
    guidance: float | None = None
    fps: float | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    multiple: int = 1
    both_sides: bool = False
    lengths: range = range(1, MAX_FRAMES + 1)
    remade_lengths: range = range(1, MAX_FRAMES + 1, 4)
    crops: bool = False
    dtypes: Mapping[str, str] = field(default_factory=dict)
    tokenizer: str | None = None
    tiling: bool = False
    with_image: str | None = None
    with_video: str | None = None
    needs: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
