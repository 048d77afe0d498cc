"""`mindsd serve`."""

import socket
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mindsd_kit.cli import flags
from mindsd_kit.errors import ArgumentError
from mindsd_kit.loading.spec import ModelSpec

if TYPE_CHECKING:
    from mindsd_kit.generation.request import Request


@flags.with_pipeline_flags
def serve(
    spec: ModelSpec,
    requests: "list[Request]",
    config: flags.ConfigName = None,
    host: Annotated[str, Option(help="Any other than this machine's own needs MINDSD_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    replicas: Annotated[int, Option(min=1, help="Copies of the model. Each runs one request at a time.")] = 1,
    output: Annotated[Path, Option(help="The folder that keeps the videos.")] = Path("mindsd-videos"),
    limit: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Such as queue=8. Can be repeated.")] = None,
    ulysses: Annotated[int | None, Option(min=1, help="Split each replica's sequence over this many devices.")] = None,
    guidance_parallel: Annotated[
        bool, Option("--guidance-parallel", help="Give each guidance branch its own devices.")
    ] = False,
    shard_weights: Annotated[
        bool, Option("--shard-weights", help="Let each device of a replica hold only a share of the weights.")
    ] = False,
    compiled: flags.Compile = False,
) -> None:
    """Serve a model over HTTP, with OpenAI's API for images and videos. Flags such as --steps are the defaults."""
    from mindsd_kit.config import load_config
    from mindsd_kit.config.checked import BadKey
    from mindsd_kit.serve.settings import API_KEY_VARIABLE, Limits, ServerSettings, api_key, is_loopback
    from mindsd_kit.serve.store import folder_held

    if not (key := api_key()) and not is_loopback(host):
        raise ArgumentError(f"--host {host} lets other machines in; set {API_KEY_VARIABLE} to the key they must send")
    if len(requests) > 1:
        raise ArgumentError("--seed is the default of each request here; give it once")
    pairs = dict(text.partition("=")[::2] for text in limit or ())
    if len(pairs) < len(limit or ()):
        raise ArgumentError("--limit sets one name twice; keep one")
    try:
        limits = Limits.read(pairs)
    except BadKey as error:
        raise ArgumentError(f"--limit {error}") from None
    overrides = {"ulysses": ulysses, "guidance_parallel": guidance_parallel, "compile": compiled}
    overrides = {key: value for key, value in (overrides | {"shard_weights": shard_weights}).items() if value}
    load_config(config, **overrides)
    settings = ServerSettings(
        spec=spec,
        defaults=requests[0],
        config=None if config is None else load_config(config),
        overrides=overrides,
        replicas=replicas,
        output=output.expanduser(),
        limits=limits,
    )
    if not all(map(find_spec, ("ray", "fastapi", "uvicorn", "python_multipart"))):
        raise ArgumentError("serve needs Ray Serve; install it with `pip install 'mindsd-kit[serve]'`")
    with _bound(host, port) as listener, folder_held(settings.output):
        from mindsd_kit.serve import server

        server.run(settings, listener, key)


def _bound(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port that is taken costs no time."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError, UnicodeError) as error:
        listener.close()
        raise ArgumentError(f"--host {host} --port {port} cannot be used ({error}); choose another") from None
    return listener
