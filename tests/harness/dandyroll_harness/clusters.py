"""A real S3 server and a real Ray cluster on loopback. Neither looks for a cloud's metadata service."""

import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx

from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.tools import tool

S3_ENV = {
    "AWS_ACCESS_KEY_ID": "dandyroll",
    "AWS_SECRET_ACCESS_KEY": "only-for-tests",
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""For every client of `s3_server`."""

_TWO_NODES = """
import signal
from ray.cluster_utils import Cluster
cluster = Cluster()
for _ in range(2):
    cluster.add_node(num_cpus=1, object_store_memory=10**9, include_dashboard=False)
print("address", cluster.address, flush=True)
signal.pause()
"""


@contextmanager
def s3_server(folder, bucket):
    """MinIO with one bucket. Yields a function that gives the URL of a path in it."""
    host = f"127.0.0.1:{free_port()}"
    (folder / bucket).mkdir(parents=True)
    env = {"MINIO_ROOT_USER": S3_ENV["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": S3_ENV["AWS_SECRET_ACCESS_KEY"]}
    command = [tool("minio"), "server", folder, "--address", host, "--quiet"]

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{host}/minio/health/cluster").status_code == 200

    with running(command, folder.with_suffix(".log"), env | {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}):
        wait_until(answers, 120)
        yield lambda path: f"s3://{bucket}/{path}?region=us-east-1&scheme=http&endpoint_override={host}"


@contextmanager
def ray_cluster():
    """Two nodes with a core each. Yields the `address`, the `env` for a client, and the parent `process`."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)))
        # Without this file the head asks three metadata addresses which cloud it is in, even with statistics off.
        (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        env = S3_ENV | {"HOME": str(folder), "XDG_CACHE_HOME": cache, "RAY_USAGE_STATS_ENABLED": "0"}
        env["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"  # or it would report that they are off
        # Ray finds its own address by a route to a public one, unless it is told to stay on loopback.
        env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": str(folder)}
        env["RAY_worker_niceness"] = "0"  # at Ray's usual 15 they starve beside other tests
        log = folder / "cluster.log"
        process = stack.enter_context(running([sys.executable, "-c", _TWO_NODES], log, env))
        wait_until(lambda: "address " in log.read_text() or process.poll() is not None, 300)
        assert process.poll() is None, log.read_text()
        yield SimpleNamespace(address=log.read_text().split("address ")[-1].split()[0], env=env, process=process)
