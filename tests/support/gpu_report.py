"""`make test-gpu`: the tests, `verify`, `calibrate`, the benchmarks and the Gluon soak test, into one JSON file."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

from mindsd_kit.generation.io.output_files import save_text
from mindsd_kit.kernels.attention.triton import GLUON_VARIABLE

_OFFLINE = "triton_builds or triton_costs"  # These need no GPU, and `make test` has them.
_GRACE = 8  # seconds in which an interrupted stage may write what it has found


class Stage(NamedTuple):
    name: str
    share: float  # of the whole time, the most that it may take
    module: str  # pytest or mindsd_kit
    arguments: list[str]
    gluon: bool = False  # It runs only if the stage before has passed a soak test.


def stages(options):
    """The first compiles most kernels, in parallel. The Gluon kernel comes last, since a stall may block the GPU."""

    def tests(name, share, which):
        chosen = f"({which}) and not ({_OFFLINE})" + (f" and ({options.k})" if options.k else "")
        folders = ["tests/kernels", "tests/precision"]
        workers = ["--numprocesses", options.workers, "--maxprocesses", "12"]
        return Stage(name, share, "pytest", ["-q", *workers, "-m", "", "-k", chosen, *folders])

    device, length = ["--device", options.device], ["--tokens", options.tokens] if options.tokens else []
    bench = ["bench", "--only", "model", "--repeats", "1", *device, *length]
    return [
        tests("tests", 0.45, "(on_device or triton) and not gluon"),
        Stage("verify", 0.3, "mindsd_kit", ["verify", *device]),
        Stage("calibrate", 0.35, "mindsd_kit", ["calibrate", *device, *length]),
        Stage("bench", 0.35, "mindsd_kit", bench),
        tests("gluon tests", 0.4, "gluon"),
        Stage("gluon bench", 0.3, "mindsd_kit", bench, gluon=True),
    ]


def run_stage(stage, seconds):
    """Its verdict and its findings. A stage that overruns is interrupted, and then ended with its workers."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, open(findings := Path(folder, "findings"), "w") as printed:
        is_pytest = stage.module == "pytest"
        process = subprocess.Popen(
            [sys.executable, "-m", stage.module, *stage.arguments, f"--junitxml={findings}" if is_pytest else "--json"],
            stdout=None if is_pytest else printed,
            env={**os.environ, GLUON_VARIABLE: str(int(stage.gluon)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        try:
            verdict = "pass" if process.wait(seconds) == 0 else "FAIL"
        except subprocess.TimeoutExpired:
            verdict = "FAIL: out of time"
        finally:
            if process.returncode is None:
                _end(process)
        text = findings.read_text()
    try:
        result = (_test_results if is_pytest else json.loads)(text)
    except (ElementTree.ParseError, json.JSONDecodeError):
        result, verdict = text, "FAIL: no findings" if verdict == "pass" else verdict
    return {"verdict": verdict, "seconds": round(time.monotonic() - started), "result": result}


def _end(process):
    try:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _test_results(junit):
    results = {"passed": [], "skipped": {}, "failed": {}}
    for case in ElementTree.fromstring(junit).iter("testcase"):
        name, outcomes = case.get("name"), {child.tag: child.get("message") for child in case}
        if outcomes.keys() & {"failure", "error"}:
            results["failed"][name] = outcomes.get("failure") or outcomes.get("error")
        elif "skipped" in outcomes:
            results["skipped"][name] = outcomes["skipped"]
        elif name:  # A test that was interrupted has none.
            results["passed"].append(name)
    return results


def run_all(chosen, seconds, output):
    """Whether nothing failed. The file is written after every stage, in case one takes the machine down."""
    report, deadline, is_soaked = {}, time.monotonic() + seconds, False
    for stage in chosen:
        print(f"== {stage.name}", flush=True)
        if stage.gluon and not is_soaked:
            report[stage.name] = {"verdict": "skip: the soak test has not passed"}
        else:
            report[stage.name] = done = run_stage(stage, min(stage.share * seconds, deadline - time.monotonic()))
            is_soaked = (
                done["verdict"] == "pass" and stage.module == "pytest" and "test_soak" in done["result"]["passed"]
            )
        save_text(output, json.dumps(report, indent=1), overwrite=True)
    print(*(f"{name}: {outcome['verdict']}" for name, outcome in report.items()), f"See {output}", sep="\n")
    return not any(outcome["verdict"].startswith("FAIL") for outcome in report.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all stages together")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--tokens", help="one length for all benchmarks")
    parser.add_argument("--workers", default="auto", help="of pytest")
    parser.add_argument("-k", help="narrows the tests, as in pytest")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; install a CUDA or ROCm build of it in .venv")
    sys.exit(not run_all(stages(options), options.seconds, options.output))


if __name__ == "__main__":
    main()
