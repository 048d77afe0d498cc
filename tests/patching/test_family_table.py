"""The tables of families in docs/models.md and docs/devices.md say what the code does."""

import re
from pathlib import Path

import pytest

from mindsd_kit import MindsdError, patch
from mindsd_kit.models import FAMILIES, family_of
from mindsd_kit.patching.features.fused_layers import norms, rotary
from tests.support import families


def rows(page, class_column):
    table = re.search(r"## Families.*?((^\|[^\n]*\n)+)", (DOCS / page).read_text(), re.M | re.S)[1]
    cells = [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]
    return {row[class_column].strip("`"): row for row in cells}


DOCS = Path(__file__).parents[2] / "docs"
ROWS, DEVICE_ROWS = rows("models.md", 1), rows("devices.md", 0)


def test_they_list_every_family():
    assert list(ROWS) == list(DEVICE_ROWS) == list(FAMILIES)


def lacks_only_processes(pipe, **keys):
    with pytest.raises(MindsdError) as refusal:
        patch(pipe, **keys)
    return "torchrun" in str(refusal.value)


def takes_cache(pipe):
    try:
        patch(pipe, cache={"method": "first_block"}).remove()
    except MindsdError:
        return False
    return True


@pytest.mark.parametrize("name", families.BUILDERS)
def test_its_rows_are_true(name):
    job, _ = families.build(name)
    family = family_of(job.model)
    _, _, beside, _, cache, fused = ROWS[type(job.model).__name__]
    assert beside.partition(":")[0] == (family.text or "\N{EN DASH}")
    assert (cache == "yes") == takes_cache(job.pipe)
    found = [any(True for _ in swap.find(job.model)) for swap in (norms.RMS, norms.MODULATED, rotary.ROTARY)]
    assert fused == ("yes" if all(found[1:]) else "in part" if any(found) else "no")

    _, ulysses, caches = DEVICE_ROWS[type(job.model).__name__]
    assert (ulysses == "yes") == lacks_only_processes(job.pipe, ulysses=2)
    taken = [
        kind for kind in ("replay", "first_block") if lacks_only_processes(job.pipe, ulysses=2, cache={"method": kind})
    ]
    assert taken == {"both": ["replay", "first_block"], "`replay`": ["replay"], "\N{EN DASH}": []}[caches]
