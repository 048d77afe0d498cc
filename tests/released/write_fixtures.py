"""Writes this folder's fixtures. Only a released commit may write them, and none is ever edited:

PYTHONPATH=RELEASED_CHECKOUT python tests/released/write_fixtures.py
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import surface

import mindsd_kit
from mindsd_kit import cli
from mindsd_kit.evaluate.runner import Runner

HERE = Path(__file__).resolve().parent


def write_json(name, data):
    """One entry a line."""
    sections = (
        f"{json.dumps(title)}: {{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) + "\n}"
        for title, part in data.items()
    )
    (HERE / name).write_text("{" + ",\n".join(sections) + "}\n")


def interrupt_tune(generations):
    generate, turns = Runner.generate, iter(range(generations))

    def counted(runner, call):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        return generate(runner, call)

    Runner.generate = counted
    with contextlib.suppress(SystemExit):
        cli.main([*surface.INTERRUPTED_TUNE, "--config", str(HERE / "start.yaml")])
    shutil.copytree("tuned.yaml.state", HERE / "tuned.yaml.state", dirs_exist_ok=True)


with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    printed = {name: sorted(surface.keys(surface.run(arguments))) for name, arguments in surface.COMMANDS.items()}
    described = {"names": surface.names(), "operators": surface.operators(), "flags": surface.flags(), "json": printed}
    write_json("surface.json", described)
    tuned = mindsd_kit.tune(surface.load_demo_pipeline(), [surface.CALL], 10, budget=8, config=surface.SPARSE)
    tuned.save(HERE / "tuned.yaml")
    files = {path.name: mindsd_kit.load_config(path).to_dict() for path in sorted(HERE.glob("*.yaml"))}
    Path("tuned.yaml").unlink(missing_ok=True)
    write_json("configs.json", {"files": files})
    interrupt_tune(3)
