"""The private names of Ray that keep it off the network. tests/serve/test_upstream.py checks each."""

import contextlib
from collections.abc import Iterator

import ray
from ray._common.network_utils import build_address
from ray._private import ray_constants, services, utils
from ray.serve._private import replica

from mindsd_kit.attributes import overridden

LOCAL_ENVIRONMENT = {
    # With clusters switched off, every part of Ray listens on 127.0.0.1, and none looks for the machine's address.
    ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would start an idle worker for each core, which only tasks use.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other program starves the ranks.
    "RAY_memory_monitor_refresh_ms": "0",  # It kills ranks at 95% of the host's memory, which a plan may well use.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns of its own use of Ray.
}


@contextlib.contextmanager
def starting_on_loopback() -> Iterator[None]:
    """For `ray.init`."""
    with (
        overridden(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and the usage statistics off, their process asks the clouds' metadata servers.
        overridden(services, "start_api_server", lambda *_, **__: (None, None)),
        # The dashboard's agent then runs as it does in Ray's minimal install, without its HTTP server for jobs.
        overridden(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield


def keep_replica_on_node_address() -> None:
    """After its constructor, a replica opens a gRPC port on every interface, whatever address Ray was given."""
    add_port, address = replica.add_port_to_grpc_server, build_address(ray.util.get_node_ip_address(), 0)
    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, address)
