"""A Ray cluster whose nodes each have their own network, processes and disk."""

import os
import secrets
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import yaml

from tests.cluster.servers import BRIDGE
from tests.commands import family, wait_until

HEAD = "10.77.0.10"
# What Ray's launcher leaves on a head. It also keeps Ray from asking which cloud it is on.
LAUNCHER_FILE = {
    "provider": {"type": "local"},
    "max_workers": 2,
    "head_node_type": "head",
    "available_node_types": {"head": {"resources": {}}, "worker": {"resources": {"CPU": 1}}},
}
_ENTER = """
set -e
mount --bind "$OWN_DISK" "$DISK"
mount --bind /dev/null /etc/resolv.conf
until ip link show "$LINK" >/dev/null 2>&1; do sleep 0.05; done
ip link set lo up; ip link set "$LINK" up; ip address add "$ADDRESS/24" dev "$LINK"
ip route add default via "$GATEWAY"
cd "$HOME"
"$@" & wait
"""


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def make_bridge():
    assert list(psutil.net_if_addrs()) in ([], ["lo"]), (
        "Run these with make test-cluster, in a network of their own."
    )
    for words in (
        "link set lo up",
        "link add hub type bridge",
        f"address add {BRIDGE}/24 dev hub",
        "link set hub up",
    ):
        ip(words)


class Cluster:
    def __init__(self, folder):
        self._folder, self._count, self.nodes = folder, 0, {}
        self.disk = folder / "disk"  # the same path on every node, and another disk on each
        self.disk.mkdir()
        # The libraries without Sweepwright, which has to come with the job.
        venv.create(folder / "venv", symlinks=True)
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        own = ("PYTHONPATH", "SWEEPWRIGHT_CACHE", "HF_HOME", "HF_MODULES_CACHE", "GLOO_SOCKET_IFNAME")
        self.environment = {
            k: v for k, v in os.environ.items() if k not in own and not k.startswith("RAY_")
        } | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or the servers, which share two cores with them, starve the workers
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        self._start(HEAD, "--head", "--num-cpus=0", f"--dashboard-host={HEAD}", f"--temp-dir={self.disk}/ray")

    def add_worker(self):
        self._count += 1
        address = f"10.77.0.{20 + self._count}"
        self._start(address, f"--address={HEAD}:6379", "--num-cpus=1")
        return address

    def _start(self, address, *options):
        own, link = self._folder / address, f"n{address.rpartition('.')[2]}"
        (own / "tmp").mkdir(parents=True)
        (own / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(LAUNCHER_FILE))
        place = {"OWN_DISK": own, "DISK": self.disk, "HOME": self.disk, "TMPDIR": self.disk / "tmp"}
        place |= {"LINK": link, "ADDRESS": address, "GATEWAY": BRIDGE}
        place["PATH"] = f"{self._folder}/venv/bin:{os.environ['PATH']}"
        command = [
            "unshare",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-c",
            _ENTER,
            "-",
        ]
        command += ["python", "-m", "ray.scripts.scripts", "start", "--block", f"--node-ip-address={address}"]
        command += ["--object-store-memory=100000000", "--num-gpus=0", '--resources={"TPU": 0}', *options]
        with (own / "node.log").open("wb") as log:
            environment = self.environment | {name: str(value) for name, value in place.items()}
            self.nodes[address] = node = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        wait_until(lambda: family(node), node)
        ip(f"link add to-{link} type veth peer name {link} netns {node.pid}")
        ip(f"link set to-{link} master hub up")
        wait_until(lambda: "Ray runtime started" in (own / "node.log").read_text(), node)

    def kill(self, address):
        """As a machine is taken away: the cable first, so that no peer hears of it."""
        ip(f"link set to-n{address.rpartition('.')[2]} down")
        node = self.nodes.pop(address)
        node.kill()
        node.wait()

    def close(self):
        for address in list(self.nodes):
            self.kill(address)

    def processes(self, sign):
        """The addresses of the nodes where a process has `sign` in its command line."""
        found = []
        for address, node in self.nodes.items():
            for process in family(node):
                try:
                    found += [address] * (sign in " ".join(process.cmdline()))
                except psutil.Error:
                    continue
        return found

    def ray(self, *arguments, cwd, env=None):
        """Ray's command, as on the user's machine."""
        return subprocess.Popen(
            [Path(sys.executable).with_name("ray"), *map(str, arguments)],
            cwd=cwd,
            env=self.environment | {"RAY_ADDRESS": f"http://{HEAD}:8265"} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
