"""What can be checked without installing. tests/install/ does the rest."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PYPROJECT["project"]["optional-dependencies"]
NEEDED = [*PYPROJECT["project"]["dependencies"], *EXTRAS["plot"], *EXTRAS["gguf"], *EXTRAS["quantize"]]


def versions(lines, operator):
    return {
        canonicalize_name(requirement.name): Version(specifier.version)
        for requirement in (Requirement(line) for line in lines if not line.startswith("#"))
        for specifier in requirement.specifier
        if specifier.operator == operator
    }


def test_any_torch_is_accepted():
    assert "torch" in NEEDED


def test_every_other_dependency_has_the_lower_bound_that_is_tested():
    tested = versions((ROOT / "constraints-oldest.txt").read_text().splitlines(), "==")
    names = {canonicalize_name(Requirement(line).name) for line in NEEDED} - {"torch"}
    assert versions(NEEDED, ">=") == {name: tested.get(name) for name in names}
