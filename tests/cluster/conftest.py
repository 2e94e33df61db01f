import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fourfold import storage

# Ray reads these as it is imported. The second keeps every node on loopback.
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}

_START = """
import sys
from ray.cluster_utils import Cluster

small = {"object_store_memory": 100 * 2**20, "include_log_monitor": False}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 3, "include_dashboard": False, **small})
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def address():
    """A real Ray cluster of three cores, which keeps to loopback."""
    pytest.importorskip("ray")
    home = Path(tempfile.mkdtemp(prefix="ray"))  # short, for the paths of its sockets
    # Without this file a head node asks the cloud's metadata service where it is, even with its reports turned off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    own = {"HOME": str(home), "RAY_TMPDIR": str(home), "FOURFOLD_CACHE": str(storage.folder())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _START], env=os.environ | own, **pipes) as head:
        found = head.stdout.readline().strip()
        assert found, "the cluster did not start"
        yield found
    shutil.rmtree(home, ignore_errors=True)
