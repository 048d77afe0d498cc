"""The private names of diffusers that loading relies on. The tests of `--transformer` are their contracts."""

from typing import Any

from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES


def float32_parts(model: Any) -> set[str]:
    """A tensor stays in float32 if a part of its dotted name is among these."""
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())


def name_converter(model_class: type) -> Any:
    """diffusers' function from a single file's tensors to the model's, or None. It empties its argument."""
    known = (SINGLE_FILE_LOADABLE_CLASSES.get(cls.__name__) for cls in model_class.__mro__)
    return next((entry["checkpoint_mapping_fn"] for entry in known if entry), None)
