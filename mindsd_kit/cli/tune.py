"""`mindsd tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from mindsd_kit.cli import flags, outputs
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result, say
from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading.spec import ModelSpec

if TYPE_CHECKING:
    from mindsd_kit.generation.request import Request


@flags.with_pipeline_flags
def tune(
    spec: ModelSpec,
    requests: "list[Request]",
    psnr: Annotated[float, Option(help="The target in dB, against the dense result, for every prompt.")] = 30,
    prompts: flags.Prompts = None,
    budget: Annotated[int, Option(help="The most generations to run, from 8 to 200.")] = 40,
    config: Annotated[str, Option(help="The preset or YAML file to start from. Its other keys are kept.")] = "balanced",
    output: Annotated[Path, Option(help="The YAML file to write.")] = Path("tuned.yaml"),
    overwrite: flags.Overwrite = False,
    compiled: flags.Compile = False,
    as_json: flags.Json = False,
) -> None:
    """Find the fastest config that meets a PSNR target, and write it as YAML.

    After an interruption, the same command resumes. Exits with 1, and writes no config, if there is no such config.
    """
    from mindsd_kit.config import load_config
    from mindsd_kit.generation.request import Problems
    from mindsd_kit.generation.rows import read_requests

    base = load_config(config, compile=True) if compiled else load_config(config)
    outputs.check(output, (".yaml", ".yml"), overwrite)
    requests = read_requests(requests, prompts)
    folder = output.with_name(f"{output.name}.state")

    with libraries_print_to_stderr():
        from mindsd_kit.cli.loading import load_runner
        from mindsd_kit.evaluate.spacing import spread
        from mindsd_kit.evaluate.tune.calls import MOST_CALLS
        from mindsd_kit.evaluate.tune.state import discard
        from mindsd_kit.evaluate.tune.tuning import check_request, run_tuning
        from mindsd_kit.generation.session import Session

        check_request(psnr, budget, base)
        session = Session(spec, "dense")
        if session.resolved.checkpoint.has_family:  # Otherwise only the cache is searched.
            session.resolved.check_config(base)
        session.check(requests)
        if len(requests) > MOST_CALLS:
            say(f"Drawing on {MOST_CALLS} of the {len(requests)} rows, spread over the file")
        calls, problems = [], Problems()
        for request in spread(requests, MOST_CALLS):
            with problems.at(request.file, request.line):  # for an image that cannot be read
                calls.append({**session.prepare(request).arguments, "seed": request.seed})
        problems.raise_any()
        if (fps := requests[0].fps) is not None and not calls[0].keys() & {"frame_rate", "fps"}:
            raise ArgumentError(f"--fps {fps:g}: tune writes no video, and this model takes none; leave it out")
        try:
            runner = load_runner(session, requests, [base])
            result = session.retrying(lambda: run_tuning(runner, calls, psnr, budget, base, folder, say))
        except KeyboardInterrupt:
            say("Interrupted. Run the same command to resume.")
            raise Exit(130) from None

    if result.met:
        result.save(output, overwrite=overwrite)
    ending = f"Wrote {output}" if result.met else "No config was written."
    if result.outcome in ("missed", "unconfirmed"):
        ending += f" The measurements stay in {folder}, for a run with another --psnr or --budget."
    else:
        discard(folder)
    print_result(f"{result}\n{ending}", {"output": str(output) if result.met else None, **result.to_dict()}, as_json)
    if not result.met:
        raise Exit(1)
