"""The tokenizers of some checkpoints need packages that the development tools would bring along unnoticed."""

import json

import imageio.v2 as imageio
import pytest

from mindsd_kit.loading.recipes import RECIPES
from tests.support import checkpoints, recipe_commands

EACH_COMMAND = """
import json, sys
from mindsd_kit.cli import main
for words in json.loads(sys.argv[1]):
    try:
        main(words)
    except SystemExit as done:
        assert not done.code, words
"""
# The real package downloads several models, to judge prompts and frames that mean nothing here.
GUARDRAIL = """
import torch
class CosmosSafetyChecker(torch.nn.Module):
    device, dtype = torch.device("cpu"), torch.float32
    check_text_safety = check_video_safety = staticmethod(lambda given: given)
"""


@pytest.fixture
def generate(environment, sources, tmp_path):
    """Runs the command of each named recipe, with any further flags. Returns the facts about each video, by name."""
    environment.install(sources["wheel"])
    recipe_commands.write_inputs(tmp_path)

    def run(flags_by_name):
        commands = [
            [*recipe_commands.on_folder(name, checkpoints.save(name, tmp_path / name)), "--device=cpu", "--json", *more]
            for name, more in flags_by_name.items()
        ]
        output = environment.run(environment.bin / "python", "-c", EACH_COMMAND, json.dumps(commands), cwd=tmp_path)
        results = list(map(json.loads, output.stdout.splitlines()))
        assert [(x["settings"]["recipe"], x["width"], x["height"]) for x in results] == [
            (name, 64, 64) for name in flags_by_name
        ]
        videos = {x["settings"]["recipe"]: tmp_path / x["output"] for x in results if x["frames"] > 1}
        return {name: imageio.get_reader(file).get_meta_data() for name, file in videos.items()}

    return run


def test_recipes_run_after_a_clean_install(generate):
    videos = generate({recipe.name: [] for recipe in RECIPES if not recipe.needs} | {"LTX-2": ["--image=cat.png"]})
    assert [name for name, facts in videos.items() if "audio_codec" in facts] == ["LTX-2"]


def test_the_other_recipes_run_with_the_packages_that_they_ask_for(environment, generate):
    environment.pip("install", "--no-compile", "torchvision")  # and the torch that it pins
    (environment.site_packages / "cosmos_guardrail.py").write_text(GUARDRAIL)
    (record := environment.site_packages / "cosmos_guardrail-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: cosmos_guardrail\nVersion: 0\n")
    videos = generate({recipe.name: [] for recipe in RECIPES if recipe.needs})
    assert [name for name, facts in videos.items() if "audio_codec" in facts] == ["MiniMax-H3"]
    assert (videos["MiniMax-H3"]["fps"], videos["Kandinsky 5"]["fps"], videos["Cosmos"]["fps"]) == (24, 24, 16)
