"""What the patch knows about each kind of model."""

from mindsd_kit.models.family import Family, find_modules
from mindsd_kit.models.table import FAMILIES, family_of, register_family
from mindsd_kit.models.unknown import is_denoiser, unsupported

__all__ = ["FAMILIES", "Family", "family_of", "find_modules", "is_denoiser", "register_family", "unsupported"]
