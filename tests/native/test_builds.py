"""The C++ kernels under sanitizers, and for Arm. On Debian, the latter needs g++-aarch64-linux-gnu and qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
OPS = HERE.parents[1] / "ops"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "flags", "runner"),
    [
        pytest.param("c++", ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], [], id="sanitizers"),
        pytest.param("aarch64-linux-gnu-g++", ["-O3", "-static"], ["qemu-aarch64"], id="neon"),
    ],
)
def test_random_calls(compiler, flags, runner, tmp_path):
    if missing := [tool for tool in (compiler, *runner) if not shutil.which(tool)]:
        pytest.skip(f"needs {missing}")
    sources, program = [HERE / "check.cpp", *OPS.glob("*.cpp")], tmp_path / "check"
    subprocess.run([compiler, "-std=c++17", "-pthread", *flags, "-I", OPS, *sources, "-o", program], check=True)
    errors = dict(line.split() for line in subprocess.check_output([*runner, program], text=True).splitlines())
    assert max(map(float, errors.values())) < 1e-5
    assert not runner or list(errors) == ["neon"]
