import subprocess
import sys

import pytest

import mindsd_kit
from mindsd_kit import compat


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    )


@pytest.mark.parametrize(
    "code", ["from mindsd_kit.cli import main; main(['generate', '--help'])", "import mindsd_kit as m; m.load_config()"]
)
def test_help_and_configs_need_no_torch(code):
    assert "torch" not in modules_after(code)


def test_layers_and_compat_need_no_diffusers_or_vendor_library():
    loaded = modules_after("from mindsd_kit import compat, layers")
    assert not {"diffusers", "transformers", "triton", "torch_npu", "mindiesd"} & loaded


def test_public_names_resolve():
    for module in (mindsd_kit, mindsd_kit.layers, mindsd_kit.layers.masks, compat):
        assert all(hasattr(module, name) for name in module.__all__)
