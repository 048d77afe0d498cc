"""Runs the HTTP application in this process, and its replicas on a local Ray or on the cluster in RAY_ADDRESS."""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator

import psutil
import ray
import uvicorn
from ray import serve

from mindsd_kit.errors import ArgumentError
from mindsd_kit.serve import upstream
from mindsd_kit.serve.api import create_app
from mindsd_kit.serve.deployments import QUIET, RayReplicas, bind_replicas, bundle_of
from mindsd_kit.serve.settings import ServerSettings

logger = logging.getLogger("mindsd_kit.notes")

_OBJECT_STORE_BYTES = 200_000_000  # Only uploads and finished files pass through it.


def run(settings: ServerSettings, listener: socket.socket, api_key: str | None) -> None:
    """Until Ctrl-C or SIGTERM. `listener` is bound, and refuses connections until a replica is warm."""
    host, port = listener.getsockname()[:2]
    name, is_local = f"mindsd-{socket.gethostname()}-{port}", os.environ.get("RAY_ADDRESS", "local") in ("", "local")
    with contextlib.suppress(KeyboardInterrupt), local_ray() if is_local else _cluster(name):
        if is_local:
            settings = _sharing_this_machine(settings)
        logger.info("Loading and warming up the model")
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=QUIET)
        try:
            handle = serve.run(bind_replicas(settings, is_local), name=name, route_prefix=None, logging_config=QUIET)
        except RuntimeError as error:
            raise ArgumentError(f"the model did not start: {_why_it_failed(name) or error}") from None
        app = create_app(settings, RayReplicas(handle), api_key)
        listener.listen()
        logger.info(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1. Ctrl-C stops it")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)).run([listener])


@contextlib.contextmanager
def local_ray() -> Iterator[None]:
    """A Ray that only this machine can reach, and that reaches nothing else. No process outlives the block."""
    os.environ.update(upstream.LOCAL_ENVIRONMENT)
    try:
        try:
            with upstream.starting_on_loopback():
                ray.init(
                    "local",
                    include_dashboard=False,
                    resources={"TPU": 0},  # On a TPU machine, Ray would ask the cloud about the chips.
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                )
        except Exception as error:  # Ray raises the base class.
            raise ArgumentError(f"Ray did not start: {error}") from None
        yield
    finally:
        started = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:
            for process in started:  # A rank in a long step does not notice that Ray has gone.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(started, timeout=5)


@contextlib.contextmanager
def _cluster(application: str) -> Iterator[None]:
    try:
        ray.init(logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise ArgumentError(f"RAY_ADDRESS={os.environ['RAY_ADDRESS']} cannot be joined: {error}") from None
    try:
        yield
    finally:
        serve.delete(application)
        if not ((status := serve.status()).applications or status.proxies):  # Nobody else uses Serve.
            serve.shutdown()
        ray.shutdown()


def _why_it_failed(application: str) -> str:
    """Serve keeps the replica's traceback in the deployment's status. Of our own errors, the message is enough."""
    status = serve.status().applications.get(application)
    tracebacks = "".join(each.message for each in status.deployments.values()) if status else ""
    return re.split(r"(?m)^mindsd_kit\.[\w.]+: ", tracebacks)[-1].strip()


def _sharing_this_machine(settings: ServerSettings) -> ServerSettings:
    """Ray would wait for ever for devices that are not there. It gives each rank as many threads as cores."""
    ranks, resources = settings.replicas * settings.ranks, ray.cluster_resources()
    for accelerator in bundle_of(settings, is_local=True).keys() - {"CPU"}:
        if (present := int(resources.get(accelerator, 0))) < ranks:
            raise ArgumentError(
                f"{settings.replicas} replicas of {settings.ranks} ranks need {ranks} {accelerator}s, and this machine "
                f"has {present}; lower --replicas or --ulysses, or join a cluster with RAY_ADDRESS"
            )
    return settings.model_copy(update={"cpus": resources["CPU"] // ranks or 100 * resources["CPU"] // ranks / 100})
