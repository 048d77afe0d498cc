"""`mindsd compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mindsd_kit.cli import flags, outputs
from mindsd_kit.cli.console import libraries_print_to_stderr, print_result, say
from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading.spec import ModelSpec

if TYPE_CHECKING:
    from mindsd_kit.generation.request import Request


@flags.with_pipeline_flags
def compare(
    spec: ModelSpec,
    requests: "list[Request]",
    config: Annotated[
        list[str] | None, Option(help="A preset or a YAML file. Repeat it for up to 8 on one page. Default: balanced.")
    ] = None,
    output: Annotated[Path | None, Option(help="The page to write. Default: mindsd-N.html.")] = None,
    overwrite: flags.Overwrite = False,
    compiled: flags.Compile = False,
    as_json: flags.Json = False,
) -> None:
    """Run dense and patched from the same seed, print speed and fidelity, and write one HTML page."""
    from mindsd_kit.config import load_config
    from mindsd_kit.generation.rows import read_requests

    for each in config or ():  # before the slow imports
        load_config(each)
    outputs.check(output, (".html", ".htm"), overwrite)
    if len(requests) > 1:
        raise ArgumentError("--seed is given more than once, and compare shows one result; run it once for each")
    [request] = read_requests(requests)

    with libraries_print_to_stderr():
        from mindsd_kit.cli.loading import load_runner
        from mindsd_kit.evaluate.compare.comparing import named_configs, run_comparison
        from mindsd_kit.generation.session import Session

        session = Session(spec, "dense")
        session.check([request])
        # Only the step cache can speed up a model of no known family.
        configs = named_configs(config or ["balanced" if session.resolved.checkpoint.has_family else "turbo"])
        if compiled:
            configs = {name: load_config(each, compile=True) for name, each in configs.items()}
        for each_config in configs.values():
            session.resolved.check_config(each_config)
        call = session.prepare(request)
        runner, arguments = load_runner(session, [request], configs.values()), {**call.arguments, "seed": request.seed}
        results = session.retrying(lambda: run_comparison(runner, configs, arguments, say))

    result = results if results[1:] else results[0]
    output = output or outputs.unused_name(".html")
    fps = min(max(call.fps, 1), 240)  # An input video may have any rate.
    result.save(output, fps=fps, overwrite=overwrite)
    print_result(f"{result}\n\nWrote {output}", {"output": str(output), **result.to_dict()}, as_json)
