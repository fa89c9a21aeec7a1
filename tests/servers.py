"""A real S3 server and Ray's real autoscaler, on this machine's loopback interface."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.studies import ROOT

SECRET = "s3cret-that-must-not-leak"
_ONE_DISK = (
    "import shutil; shutil.rmtree = lambda path, *a, _real=shutil.rmtree, **k: "
    "None if 'working_dir_files' in str(path) else _real(path, *a, **k)"
)
"""These nodes share a disk, on which each new one would delete the others' working folder."""
_HEAD_ID = "f" * 51 + "0" * 5


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return value


def free_port():
    """SeaweedFS also takes the port that is 10,000 higher."""
    while True:
        port = 20_000 + secrets.randbelow(2000)
        if not _listens(port) and not _listens(port + 10_000):
            return port


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


class S3:
    def __init__(self):
        assert shutil.which("weed"), "These tests need SeaweedFS: see CONTRIBUTING.md."
        self.folder = tempfile.mkdtemp(prefix="s3")
        self.ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        self.variables = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3']}",
        }
        self.start()

    def start(self):
        options = {
            **{f"{name}.port": port for name, port in self.ports.items()},
            **{f"{name}.localSocket": f"{self.folder}/{name}.sock" for name in ("filer", "s3")},
            **dict.fromkeys(("ip", "ip.bind"), "127.0.0.1"),
            "dir": self.folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "s3": "true",
            "s3.port.iceberg": 0,
        }
        command = ["weed", "server", *(f"-{key}={value}" for key, value in options.items())]
        self.process = psutil.Popen(
            command, env=os.environ | self.variables, stderr=subprocess.DEVNULL
        )
        wait_for(lambda: _listens(self.ports["s3"]))

    def stop(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """A head with no CPU, and up to two workers with a logical GPU. chiscope is not installed."""

    def __init__(self, variables):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # socket paths must be short
        self.python = self._dependencies_only()
        # With this file in its home, Ray asks no cloud metadata address about its host.
        config = self.folder / "ray_bootstrap_config.yaml"
        self.port, self.dashboard = free_port(), free_port()
        provider = _AUTOSCALING["provider"] | {"gcs_address": f"127.0.0.1:{self.port}"}
        config.write_text(yaml.safe_dump(_AUTOSCALING | {"provider": provider}))
        self.variables = os.environ | variables
        self.variables |= {
            "HOME": str(self.folder),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "PATH": f"{self.python.parent}:{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.folder),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_REPORT_URL": "off",
        }
        autoscaler = {
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": _HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID,
        }
        options = (
            *("--head", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=0"),
            *(f"--port={self.port}", f"--dashboard-port={self.dashboard}"),
            f"--dashboard-agent-listen-port={free_port()}",
            *("--object-store-memory=200000000", "--disable-usage-stats"),
            *("--min-worker-port=0", "--max-worker-port=0", f"--autoscaling-config={config}"),
        )
        self.head = self._ray("start", *options, variables=autoscaler, start_new_session=True)
        wait_for(lambda: self._ray("job", "list", "--address", self.address).wait() == 0)

    @property
    def address(self):
        return f"http://127.0.0.1:{self.dashboard}"

    def submit(self, *arguments):
        """The documented command. Its log is in the `log` file of what it returns."""
        where = ("--address", self.address, "--working-dir", str(ROOT))
        return self._ray("job", "submit", *where, "--", "python", "-m", "chiscope", *arguments)

    def processes(self, part):
        """The cluster's own processes whose command line has some text in it."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_ours = (
                    process.environ().get("RAY_AUTH_TOKEN") == self.variables["RAY_AUTH_TOKEN"]
                )
                is_ours = is_ours or self.head in process.parents()
                if is_ours and part in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def workers(self):
        return [
            each for each in self.processes("raylet/raylet") if "GPU,1" in " ".join(each.cmdline())
        ]

    def stop(self):
        for process in self.processes(""):
            kill_tree(process)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _ray(self, *arguments, variables=None, **options):
        command = [self.python, "-m", "ray.scripts.scripts", *arguments]
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as log:
            streams = {"stdout": log, "stderr": log, "env": self.variables | (variables or {})}
            process = psutil.Popen(command, cwd=self.folder, **streams, **options)
        process.log = Path(log.name)
        return process

    def _dependencies_only(self):
        """A Python that sees this one's packages, but not its link to chiscope."""
        venv.create(self.folder / "env", symlinks=True)
        packages = self.folder / f"env/lib/python3.{sys.version_info.minor}/site-packages"
        (packages / "others.pth").write_text(sysconfig.get_path("purelib"))
        (packages / "one_disk.pth").write_text(_ONE_DISK)
        return self.folder / "env/bin/python"


_AUTOSCALING = {
    "cluster_name": "local",
    "max_workers": 2,
    "idle_timeout_minutes": 0.15,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "launch_multiple"), True),
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {
            "resources": {"CPU": 2, "GPU": 1, "object_store_memory": 200_000_000},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 2,
        },
    },
    **{
        f"{stage}_commands": []
        for stage in ("initialization", "setup", "head_setup", "worker_setup")
    },
    **{f"{node}_start_ray_commands": [] for node in ("head", "worker")},
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
}
