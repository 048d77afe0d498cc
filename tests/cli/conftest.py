from typing import NamedTuple

import pytest

from mindsd_kit.cli import main
from tests.support.commands import last_flag_wins


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def mindsd(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder. Unless `verbatim`, a flag overrides an earlier one."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, verbatim=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as raised:
            main(list(map(str, arguments)) if verbatim else last_flag_wins(arguments))
        return Result(raised.value.code, *capsys.readouterr())

    return run
