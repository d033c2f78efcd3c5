"""Hosts made of Linux namespaces, each with its own network, processes, name and home.

They can be joined by a bridge, and have no route to anywhere else. Making them needs root.
"""

import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

import psutil

HOME = "/run/home"
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SUBNET = "10.77.0.0/24"

_NAMESPACES = ("--net", "--mount", "--uts", "--pid")

# Runs as the host's first process, so that closing its input ends everything on the host.
_BOOT = """
set -e
hostname "$NAME"
ip link set lo up
mount -t tmpfs tmpfs /run
mkdir "$HOME"
mount --bind "$FOLDER/home" "$HOME"
mount --bind "$FOLDER/hosts" /etc/hosts
{setup}
echo up
read -r _
"""


def address_of(number: int) -> str:
    return SUBNET.replace("0/24", str(number))


class Host:
    """It is named after `folder`, and its home is `folder/home`. It sees this machine's files.

    `setup` is a script to run at boot, `names` has the addresses of other hosts by name, and
    `environ` is added to the environment of every script.
    """

    def __init__(
        self,
        folder: Path,
        address: str,
        *,
        setup: str = "",
        names: Mapping[str, str] | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> None:
        self.address, self.home = address, folder / "home"
        self._environ = {"PATH": PATH, "HOME": HOME, "USER": "root", "LANG": "C.UTF-8"}
        self._environ.update(environ or {})
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / ".bashrc").touch()
        known = {"localhost": "127.0.0.1", folder.name: address, **(names or {})}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in known.items()))
        boot = ["bash", "-c", _BOOT.format(setup=setup)]
        self._process = subprocess.Popen(
            ["unshare", *_NAMESPACES, "--mount-proc", "--kill-child", *boot],
            env={"PATH": PATH, "HOME": HOME, "NAME": folder.name, "FOLDER": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout
        if self._process.stdout.readline() != b"up\n":
            self.power_off()
            raise RuntimeError(f"The host {folder.name} did not boot.")
        self.pid = psutil.Process(self._process.pid).children()[0].pid

    def start(
        self, script: str, stdin: int = subprocess.DEVNULL, stderr: int | None = subprocess.PIPE
    ) -> subprocess.Popen[str]:
        """Run a script as somebody who has logged in."""
        return subprocess.Popen(
            [
                *("nsenter", "--target", str(self.pid), *_NAMESPACES),
                *("bash", "-c", f"cd; . ~/.bashrc; set -eo pipefail; {script}"),
            ],
            env=self._environ,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def run(self, script: str) -> str:
        return output_of(self.start(script))

    def bridge(self, *others: "Host", shaping: str | None = None) -> None:
        """Join the others by a bridge on this host. `shaping` is a `tc` qdisc for their links."""
        self.run("ip link add bridge0 up type bridge")
        self.run(f"ip address add {self.address}/24 dev bridge0")
        for number, other in enumerate(others):
            port = f"port{number}"
            # The process ids are this machine's, so only the network namespace is entered.
            ends = f"{port} netns {self.pid} type veth peer name eth0 netns {other.pid}"
            link = f"nsenter --target {self.pid} --net ip link add {ends}"
            subprocess.run(shlex.split(link), env={"PATH": PATH}, check=True)
            self.run(f"ip link set {port} master bridge0 up")
            other.run(f"ip address add {other.address}/24 dev eth0; ip link set eth0 up")
            if shaping:  # a qdisc holds back only what leaves, so each end needs one
                self.run(f"tc qdisc add dev {port} root {shaping}")
                other.run(f"tc qdisc add dev eth0 root {shaping}")
        for host in self, *others:
            routes = [route.split()[0] for route in host.run("ip route").splitlines()]
            if routes != [SUBNET]:
                raise RuntimeError(f"{host.address} should reach only {SUBNET}, not {routes}.")

    def bytes_received(self) -> int:
        """Over its link to the bridge, since it booted."""
        counters = Path(f"/proc/{self.pid}/net/dev").read_text()
        return int(counters.partition("eth0:")[2].split()[0])

    def power_off(self) -> None:
        if self._process.returncode is None:
            self._process.communicate()


def output_of(process: subprocess.Popen[str]) -> str:
    output, errors = process.communicate(timeout=180)
    if process.returncode:
        raise RuntimeError(
            f"A script on a host exited with {process.returncode}.\n{output}{errors}"
        )
    return output
