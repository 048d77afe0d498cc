"""Virtual environments that cannot see the source tree or the development tools."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1200, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    @classmethod
    def create(cls, folder, with_pip=False):
        venv.create(folder, symlinks=True, with_pip=with_pip)
        return cls(folder)

    def clone(self, folder):
        """A new environment with the same packages, as hard links."""
        clone = self.create(folder)
        shutil.copytree(self.site_packages, clone.site_packages, copy_function=os.link, dirs_exist_ok=True)
        return clone

    def remove_compilers(self):
        """Leave only Python and git on the path."""
        (self.bin / "git").symlink_to(shutil.which("git"))
        self.variables = {name: value for name, value in self.variables.items() if name not in ("CC", "CXX")}
        self.variables["PATH"] = str(self.bin)

    def run(self, *command, cwd=None):
        return run(*command, cwd=cwd or self.folder, env=self.variables)

    def pip(self, *arguments):
        return self.run(self.bin / "python", "-m", "pip", *arguments).stdout

    def python(self, code):
        return self.run(self.bin / "python", "-c", code).stdout

    def install(self, source):
        # pip would reuse a wheel that it built earlier, with or without a compiler.
        self.pip("install", "--no-cache-dir", source)
