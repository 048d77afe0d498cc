import json
import os
import subprocess

from PIL import Image

from tests.support import pipelines

# Root ignores permissions, until it gives up this capability.
OBEYING_PERMISSIONS = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") * (os.geteuid() == 0)


def test_a_local_model_generates_offline_with_a_read_only_home(environment, sources, tmp_path):
    environment.install(sources["wheel"])
    home, work = tmp_path / "home", tmp_path / "work"
    pipelines.complete_wan().save_pretrained(home / "wan")
    (home / "short.yaml").write_text("min_tokens: 0\n")
    work.mkdir()
    for path in (home, *home.rglob("*")):
        path.chmod(0o555)
    probe = subprocess.run([*OBEYING_PERMISSIONS, "touch", home / "probe"], capture_output=True, env={"LC_ALL": "C"})
    assert b"Permission denied" in probe.stderr

    # No other variable, so that every library looks for its cache in the home folder.
    environment.variables = {"HOME": str(home), "HF_HUB_OFFLINE": "1", "PATH": os.defpath}
    model = ("--model", home / "wan", "--config", home / "short.yaml", "--prompt", "a cat", "--device", "cpu")
    size = ("--height", 32, "--width", 48, "--frames", 5, "--steps", 4)
    command = (environment.bin / "mindsd", "generate", *model, *size, "--output", "cat.gif", "--json")
    report = json.loads(environment.run(*OBEYING_PERMISSIONS, *command, cwd=work).stdout)["report"]
    assert report["sparse_calls"] > 0
    assert report["backend"] == "cpu"
    with Image.open(work / "cat.gif") as clip:
        assert (clip.size, clip.n_frames) == ((48, 32), 5)
