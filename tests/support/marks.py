import pytest

from mindsd_kit.patching.versions import OLDEST_FOR_ULYSSES, has_diffusers

needs_ulysses = pytest.mark.skipif(
    not has_diffusers(OLDEST_FOR_ULYSSES), reason=f"ulysses needs diffusers {OLDEST_FOR_ULYSSES}"
)
