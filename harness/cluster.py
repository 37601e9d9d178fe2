"""A real Ray cluster of two one-core nodes, which stays on loopback."""

import os
import secrets
from contextlib import contextmanager
from unittest import mock


@contextmanager
def start_ray_cluster():
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes every address 127.0.0.1.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", secrets.token_hex()),
    }
    # Even with statistics off, Ray's API server calls the clouds' metadata addresses.
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
        health_checks = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 1000}
        try:
            cluster.add_node(include_dashboard=False, _system_config=health_checks, **node)
            cluster.add_node(**node)
            yield cluster
        finally:
            cluster.shutdown()
