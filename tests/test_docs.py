import re
from pathlib import Path

import pytest

from mindsd_kit import load_config

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("benchmarks/*.md")),
]


def samples(language):
    pattern = rf"```{language}\n(.*?)```"
    return [pytest.param(code, id=page.stem) for page in PAGES for code in re.findall(pattern, page.read_text(), re.S)]


@pytest.mark.parametrize("code", samples("yaml"))
def test_yaml_samples_load(code, tmp_path):
    (tmp_path / "sample.yaml").write_text(code)
    assert load_config(tmp_path / "sample.yaml") != load_config()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_to_sections_name_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.+)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
