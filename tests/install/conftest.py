import shutil
import sys
from pathlib import Path

import pytest

from tests.install.environments import Environment, run


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """Removed afterwards, unlike pytest's own folders: it holds gigabytes."""
    folder = tmp_path_factory.mktemp("installs")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def repository(scratch, pytestconfig):
    """The working tree as a new commit. It has no ignored files, so an earlier build cannot fill a gap."""
    root, folder = pytestconfig.rootpath, scratch / "repository"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=root).stdout.split("\0")
    for name in (name for name in names if (root / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "--all"], ["commit", "--message", "Working tree"]):
        run(*git, *command)
    return folder


@pytest.fixture(scope="session")
def sources(scratch, repository):
    """What to give `pip install`, for each route. The wheel is built from the sdist."""
    run(sys.executable, "-m", "build", "--outdir", scratch / "dist", repository, cwd=scratch)
    (wheel,), (sdist,) = (scratch.glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{repository.as_uri()}"}


@pytest.fixture(scope="session")
def users_torch(pytestconfig):
    pins = Path(pytestconfig.rootpath, "constraints.txt").read_text().splitlines()
    return next(pin for pin in pins if pin.startswith("torch=="))


@pytest.fixture(scope="session")
def dependencies(scratch, sources, users_torch):
    """A user's torch, and whatever pip adds for the wheel today. Installed once, since that takes minutes."""
    environment = Environment.create(scratch / "dependencies", with_pip=True)
    environment.pip("install", "--no-compile", users_torch)
    environment.pip("install", "--no-compile", sources["wheel"])
    environment.pip("uninstall", "--yes", "mindsd-kit")
    # Compiles only the modules that are used, which is far quicker than pip compiling them all.
    environment.python("from diffusers import WanPipeline")
    return environment


@pytest.fixture
def environment(dependencies, scratch, request):
    """A new virtual environment without mindsd-kit or any development tool."""
    return dependencies.clone(scratch / request.node.name)
