"""What mindsd_kit/serve/upstream.py relies on. test_server.py checks the sockets of a running server."""

import inspect

from ray._private import node, services
from ray.serve._private import replica

from mindsd_kit.serve import upstream


def test_ray_starts_on_loopback_without_the_process_that_asks_the_clouds():
    assert "services.start_api_server(" in inspect.getsource(node.Node.start_api_server)
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    real = services.start_api_server
    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    with upstream.starting_on_loopback():
        assert (services.start_api_server(), services.get_node_ip_address()) == ((None, None), "127.0.0.1")
    assert services.start_api_server is real


def test_a_replica_opens_its_port_through_the_function_that_we_replace(monkeypatch):
    source = inspect.getsource(replica)
    assert source.index("def _on_initialized") < source.index('add_port_to_grpc_server(self._server, "[::]:0")')
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda _, address: address)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    upstream.keep_replica_on_node_address()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == "127.0.0.1:0"
