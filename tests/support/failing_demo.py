"""For `--pipeline`: the demo model, which fails where a file named `fault.json` in the current folder says so."""

import json
import os
import signal
from pathlib import Path

import torch

from mindsd_kit.demo.pipeline import load_demo_pipeline


def build():
    pipe, file = load_demo_pipeline(), Path("fault.json")
    fault = json.loads(file.read_text()) if file.exists() else {}
    passes = []

    def fail(*_):
        passes.append(None)
        is_due = len(passes) - fault.get("pass", 0) in range(fault.get("times", 1))
        if is_due and fault.get("rank", 0) == int(os.environ.get("RANK", "0")):
            if fault.get("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            raise torch.OutOfMemoryError

    pipe.transformer.blocks[2].register_forward_pre_hook(fail)
    return pipe
