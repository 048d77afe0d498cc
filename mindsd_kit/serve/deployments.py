"""The Ray Serve deployments. `build` is the application for `serve deploy` and KubeRay."""

import asyncio
import contextvars
import dataclasses
import logging
import os
import socket
import uuid
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from mindsd_kit.config import Config, load_config
from mindsd_kit.config.checked import clean_keys, unknown_key
from mindsd_kit.errors import ArgumentError
from mindsd_kit.generation.request import Request
from mindsd_kit.loading.spec import ModelSpec
from mindsd_kit.serve import upstream
from mindsd_kit.serve.api import create_app
from mindsd_kit.serve.messages import Failure, Job, Made, ReplicaLost
from mindsd_kit.serve.settings import API_KEY_VARIABLE, ServerSettings, api_key

logger = logging.getLogger("ray.serve")

QUIET = {"log_level": "ERROR", "enable_access_log": False}  # Serve warns of every start that takes over 30 s.
_RESOURCES = {"cuda": "GPU", "npu": "NPU"}
_PROGRESS_SECONDS = 0.2
_CHECK_SECONDS = 10


def build(args: dict[str, Any]) -> serve.Application:
    """`args` has the flags of `mindsd serve` as keys, and `cpus` for each rank."""
    settings = settings_of(args)
    return Gateway.bind(settings, bind_replicas(settings))  # type: ignore[attr-defined]


def settings_of(args: dict[str, Any]) -> ServerSettings:
    rest = clean_keys(args)
    groups = {
        "spec": [field.name for field in dataclasses.fields(ModelSpec)],
        "defaults": [key for key in Request.model_fields if key not in ("lora", "name", "arguments", "file", "line")],
        "overrides": Config.known_keys(),
    }
    own = ["config", "replicas", "cpus", "output", "limits"]
    parts = {name: {key: rest.pop(key) for key in keys if key in rest} for name, keys in groups.items()}
    if unknown := [key for key in rest if key not in own]:
        raise unknown_key(unknown[0], [*own, *groups["spec"], *groups["defaults"]])
    if "config" in rest:
        rest["config"] = load_config(rest["config"])
    return ServerSettings.read(parts | rest)


def bundle_of(settings: ServerSettings, is_local: bool = False) -> dict[str, float]:
    """The resources of one rank, by Ray's names."""
    if ":" in (device := settings.spec.device.lower()):
        raise ArgumentError(
            f"--device {device}: Ray chooses each rank's device; write {device.partition(':')[0]}, and name those "
            "that it may use in CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES"
        )
    if device == "auto":
        device = next((kind for kind, name in _RESOURCES.items() if ray.cluster_resources().get(name)), "cpu")
        if device == "cpu" and not (is_local or settings.spec.is_demo):  # An autoscaler may not have started any yet.
            raise ArgumentError("--device auto: the cluster has no GPU or NPU at the moment; write cuda, npu or cpu")
    return {"CPU": settings.cpus} | ({_RESOURCES[device]: 1} if device in _RESOURCES else {})


def ranks_on_node(settings: ServerSettings, bundle: dict[str, float], node: dict[str, float]) -> int:
    """The most that Ray may put on a node with these resources. Each plans with its share of the host's memory."""
    fitting = min(int(node[name] / amount) for name, amount in bundle.items())
    return max(min(settings.replicas, fitting // settings.ranks), 1) * settings.ranks


def bind_replicas(settings: ServerSettings, is_local: bool = False) -> serve.Application:
    bundle = bundle_of(settings, is_local)
    options = {"placement_group_bundles": [bundle] * settings.ranks, "placement_group_strategy": "STRICT_PACK"}
    return Replica.options(num_replicas=settings.replicas, **options).bind(settings, bundle)  # type: ignore[attr-defined]


@ray.remote(concurrency_groups={"check": 1, "control": 1})  # type: ignore[call-overload]
class Rank:
    """A process with one device. Jobs run in one thread, and the two other groups answer meanwhile."""

    def start(self, settings: ServerSettings, rank: int, on_node: int, meeting_file: str) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(settings.ranks), LOCAL_WORLD_SIZE=str(on_node))
        # The ranks share a machine, so they meet in a file and talk over loopback.
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, socket.if_indextoname(1))
        from mindsd_kit.parallel.groups import start_processes
        from mindsd_kit.serve.worker import Worker

        if settings.ranks > 1:
            start_processes(f"file://{meeting_file}?rank={rank}&world_size={settings.ranks}")
        self._worker = Worker(settings)

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._worker, method)(*arguments)


def _ask(rank: Any, group: str | None, method: str, *arguments: object) -> Any:
    """Outside the request's context, or Ray would cancel this call with it, and perhaps on only some of the ranks."""
    return contextvars.Context().run(rank.call.options(concurrency_group=group).remote, method, *arguments)


@serve.deployment(
    max_ongoing_requests=1,  # Every rank needs every job, in the same order.
    ray_actor_options={"num_cpus": 0},
    max_constructor_retry_count=1,
    health_check_period_s=2,
    health_check_timeout_s=120,
    request_router_config={"max_backoff_s": 0.05},  # for which a device may idle while jobs wait
    logging_config=QUIET,
)
class Replica:
    """The ranks that share each generation. They die with this process, and Serve then starts another."""

    async def __init__(self, settings: ServerSettings, bundle: dict[str, float]) -> None:  # type: ignore[misc]
        upstream.keep_replica_on_node_address()
        group = ray.util.get_current_placement_group()
        needs = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0)}
        resources = {"NPU": 1} if "NPU" in bundle else None
        places = (PlacementGroupSchedulingStrategy(group, index) for index in range(settings.ranks))  # type: ignore[arg-type]
        self._ranks = [Rank.options(**needs, resources=resources, scheduling_strategy=at).remote() for at in places]  # type: ignore[attr-defined]
        self._running: asyncio.Future[Any] | None = None
        here = ray.get_runtime_context()
        meeting_file = os.path.join(here.get_temp_dir(), f"mindsd-ranks-{uuid.uuid4().hex}")
        node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here.get_node_id())
        shared = ranks_on_node(settings, bundle, node), meeting_file
        try:
            await asyncio.gather(*(rank.start.remote(settings, i, *shared) for i, rank in enumerate(self._ranks)))
        except RayTaskError as error:
            raise error.cause from error

    async def check_health(self) -> None:
        await asyncio.gather(*(_ask(rank, "control", "progress", "") for rank in self._ranks))

    async def first_rank(self) -> Any:
        return self._ranks[0]

    async def run(self, job: Job) -> AsyncGenerator[Any, None]:
        """Yields the first rank, the progress, and at last the outcome."""
        first = self._ranks[0]
        try:
            if self._running is not None:  # A job that was cancelled runs to the end of its step.
                await asyncio.shield(self._running)
            running = self._running = asyncio.gather(*(_ask(rank, None, "run", job) for rank in self._ranks))
            try:
                yield first
                yield 0.0
                while not (await asyncio.wait([running], timeout=_PROGRESS_SECONDS))[0]:
                    yield await _ask(first, "control", "progress", job.id)
            finally:
                if not running.done():
                    _ask(first, "control", "cancel", job.id)
            outcome, self._running = running.result()[0], None
        except RayError:
            # The other ranks may wait for ever. Ending at once also keeps the next job from coming here.
            logger.exception("A rank has failed, so this replica ends")
            os._exit(1)
        yield outcome


class RayReplicas:
    """`messages.Replicas`, over the deployment's handle."""

    def __init__(self, handle: Any) -> None:
        self._handle, self._stream = handle, handle.options(method_name="run", stream=True)
        self._rank: Any = None  # Checks go straight to one, since its replica takes no call during a job.

    async def model_name(self) -> str:
        self._rank = await self._handle.first_rank.remote()
        return await _ask(self._rank, "control", "model_name")

    async def is_healthy(self) -> bool:
        application: Any = (await asyncio.to_thread(serve.status)).applications.get(self._handle.app_name)
        return bool(application and application.deployments[self._handle.deployment_name].replica_states.get("RUNNING"))

    async def check(self, job: Job) -> dict[str, Any] | Failure:
        try:
            return await asyncio.wait_for(_ask(self._rank, "check", "check", job), _CHECK_SECONDS)
        except RayTaskError as error:  # Running it would raise the same, and end the replica.
            logger.exception("A request could not be checked")
            return Failure("invalid_request", f"the request could not be checked ({type(error.cause).__name__})")
        except (RayError, TimeoutError):  # The job is checked again when it runs.
            return {}

    async def run(self, job: Job) -> AsyncGenerator[float | Made | Failure, None]:
        messages = self._stream.remote(job)
        try:
            self._rank = await anext(messages)
            async for message in messages:
                yield message
        except (RayError, RayServeException) as error:
            raise ReplicaLost(type(error).__name__) from error
        except BaseException:
            messages.cancel()
            raise


@serve.deployment(max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0}, logging_config=QUIET)
@serve.ingress()
class Gateway:
    """The HTTP application, behind Serve's own proxies. There must be one, since it holds the videos' records."""

    def __init__(self, settings: ServerSettings, handle: Any) -> None:
        upstream.keep_replica_on_node_address()
        if not (key := api_key()):
            raise ArgumentError(f"Serve's proxies may listen on any address, so set {API_KEY_VARIABLE} on the cluster")
        self._app = create_app(settings, RayReplicas(handle), key)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app
