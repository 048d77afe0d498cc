"""Each way to install, then `mindsd generate` from a folder that has nothing to do with the source."""

import json
import zipfile
from fnmatch import fnmatch

import imageio.v2 as imageio
import numpy as np
import pytest

SLOWER_PATH = "mindsd-kit takes a slower path"


def generate(environment, folder):
    """The report and standard error of a short demo clip."""
    command = ("generate", "--device", "cpu", "--steps", 3, "--frames", 8, "--output", "clip.mp4", "--json")
    # Short sequences stay dense by default, the more so on the reference back end.
    (folder / "short.yaml").write_text("extends: fast\nmin_tokens: 0\ndense_first_steps: 1\ndense_last_steps: 0\n")
    result = environment.run(environment.bin / "mindsd", *command, "--config", "short.yaml", cwd=folder)
    report = json.loads(result.stdout)["report"]
    assert report["sparse_calls"] > 0
    frames = np.array(imageio.mimread(folder / "clip.mp4"))
    assert frames.shape == (8, 64, 64, 3)
    assert frames.std() > 0
    return report, result.stderr


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_generates_on_the_native_library_and_keeps_torch(route, environment, sources, users_torch, tmp_path):
    if route == "wheel":
        environment.remove_compilers()
    environment.install(sources[route])
    report, errors = generate(environment, tmp_path)
    assert report["backend"] == "cpu"
    assert SLOWER_PATH not in errors
    assert users_torch in [line.split("+")[0] for line in environment.pip("freeze").splitlines()]


@pytest.mark.parametrize("route", ["sdist", "git"])
def test_without_a_compiler_generates_on_the_reference_back_end(route, environment, sources, tmp_path):
    environment.remove_compilers()
    environment.install(sources[route])
    report, errors = generate(environment, tmp_path)
    assert report["backend"] == "reference"
    (warning,) = (line for line in errors.splitlines() if SLOWER_PATH in line)
    assert "install a C++ compiler" in warning


def test_the_wheel_holds_the_package_its_presets_and_one_library_for_every_python(sources, repository):
    package = {file.relative_to(repository).as_posix() for file in repository.glob("mindsd_kit/**/*.*")}
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {*package, "mindsd_kit/kernels/_kernels.abi3.so"}
    assert fnmatch(sources["wheel"].name, "mindsd_kit-*-cp311-abi3-*.whl")
