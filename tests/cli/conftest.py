from typing import NamedTuple

import pytest

from mindsd_kit.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def mindsd(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main([str(argument) for argument in arguments])
        return Result(raised.value.code, *capsys.readouterr())

    return run
