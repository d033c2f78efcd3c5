"""Machines for `ray up`, made of namespaces: each has its own network, processes, home and /tmp.

They share a bridge in the launcher's namespace. No host has a route to anywhere else.
"""

import os
import shutil
import site
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import yaml

CHECKOUT = Path(__file__).parents[2]
HOME = "/run/home"
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

# Runs as the host's first process, so that closing its input ends everything on the host.
_BOOT = f"""
set -e
hostname "$NAME"
ip link set lo up
mount -t tmpfs tmpfs /run
mkdir {HOME} /run/sshd
mount --bind "$FOLDER/home" {HOME}
mount --bind "$FOLDER/hosts" /etc/hosts
mount --bind "$FOLDER/passwd" /etc/passwd
for needed in "$@"; do
    mkdir -p "$FOLDER$needed"
    mount --bind "$needed" "$FOLDER$needed"
done
mount --rbind "$FOLDER/tmp" /tmp
/usr/sbin/sshd -f {HOME}/.ssh/sshd_config
echo up
read -r _
"""

_SSHD = f"""
HostKey {HOME}/.ssh/rayreduce
AuthorizedKeysFile {HOME}/.ssh/rayreduce.pub
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes no
PidFile none
"""


def make_home(home):
    """A home with a key for SSH, and a virtual environment whose pip needs no index.

    Like a machine's image, that environment has the dependencies. rayreduce is left to `ray up`.
    """
    (home / ".ssh").mkdir(parents=True)
    keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / ".ssh/rayreduce"]
    subprocess.run(keygen, check=True)
    (home / ".ssh/sshd_config").write_text(_SSHD)
    (home / ".bashrc").write_text("export PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0\n")
    subprocess.run([sys.executable, "-m", "venv", venv := home / ".rayreduce/venv"], check=True)
    [packages] = venv.glob("lib/python*/site-packages")
    (packages / "image.pth").write_text("\n".join(site.getsitepackages()))
    for name, module in {"ray": "ray.scripts.scripts", "pip": "pip._internal.cli.main"}.items():
        start = f"from {module} import main\nraise SystemExit(main())"
        (venv / "bin" / name).write_text(f"#!{HOME}/.rayreduce/venv/bin/python\n{start}\n")
        (venv / "bin" / name).chmod(0o755)


class Host:
    def __init__(self, folder, address, home):
        self.address, self.home = address, folder / "home"
        shutil.copytree(home, self.home, symlinks=True)
        (folder / "tmp").mkdir()
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} {folder.name}\n")
        (folder / "passwd").write_text(
            f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        needed = {sys.prefix, sys.base_prefix, str(CHECKOUT)}
        self._process = subprocess.Popen(
            [
                *("unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"),
                *("bash", "-c", _BOOT, "boot", *sorted(p for p in needed if p.startswith("/tmp/"))),
            ],
            env={"PATH": PATH, "NAME": folder.name, "FOLDER": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._process.pid).children()[0].pid

    def start(self, script):
        """Run a script as somebody who has logged in."""
        return subprocess.Popen(
            [
                *("nsenter", "--target", str(self.pid), "--net", "--mount", "--uts", "--pid"),
                *("bash", "-c", f"cd; . ~/.bashrc; set -eo pipefail; {script}"),
            ],
            env={"PATH": PATH, "HOME": HOME, "USER": "root", "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, script):
        return output_of(self.start(script))

    def fail(self, script):
        """The two outputs of a script that must fail."""
        process = self.start(script)
        outputs = process.communicate(timeout=120)
        assert process.returncode, outputs
        return outputs

    def plug(self, other):
        """Connect another host to this one's bridge."""
        port = f"port{other.address.rpartition('.')[2]}"
        ends = f"{port} netns {self.pid} type veth peer name eth0 netns {other.pid}"
        enter = ["nsenter", "--target", str(self.pid), "--net"]
        subprocess.run(
            [*enter, "ip", "link", "add", *ends.split()],
            env=os.environ | {"PATH": PATH},
            check=True,
        )
        self.run(f"ip link set {port} master bridge0 up")
        other.run(f"ip address add {other.address}/24 dev eth0; ip link set eth0 up")

    def cut(self):
        """Drop every packet to and from other hosts, with no word to either side."""
        self.run("""nft 'table inet cut {
            chain in { type filter hook input priority 0; iifname eth0 drop; }
            chain out { type filter hook postrouting priority 0; oifname eth0 drop; }
        }'""")

    def power_off(self):
        if self._process.returncode is None:
            self._process.communicate()


def output_of(process):
    output, errors = process.communicate(timeout=180)
    assert process.returncode == 0, output + errors
    return output


@contextmanager
def network(folder):
    """The launcher, from which `ray up` is run, and three hosts."""
    make_home(folder / "image")
    with ExitStack() as stack:
        hosts = []
        for number, name in enumerate(["launcher", "first", "second", "third"], 1):
            hosts.append(Host(folder / name, f"10.77.0.{number}", folder / "image"))
            stack.callback(hosts[-1].power_off)
        launcher, *others = hosts
        launcher.run(f"""
            ip link add bridge0 up type bridge; ip address add {launcher.address}/24 dev bridge0
            echo 'PATH=~/.rayreduce/venv/bin:$PATH' >> ~/.bashrc
        """)
        for host in others:
            launcher.plug(host)
        for host in hosts:
            assert [route.split()[0] for route in host.run("ip route").splitlines()] == [
                "10.77.0.0/24"
            ]
        yield hosts


def ray_up(launcher, head, workers, exports=""):
    """Start the shipped cluster.yaml on these hosts, and wait until all have joined."""
    text = (CHECKOUT / "cluster.yaml").read_text()
    config = yaml.safe_load(text.replace("    END\n", f"    {exports}\n    END\n"))
    config["provider"] |= {"head_ip": head.address, "worker_ips": [w.address for w in workers]}
    config["auth"]["ssh_user"] = "root"
    (launcher.home / "cluster.yaml").write_text(yaml.safe_dump(config))
    launcher.run(f"cd {CHECKOUT}; ray up -y ~/cluster.yaml")
    head.run(f"""python -c "if True:
        import ray, time
        ray.init()
        while sum(node['Alive'] for node in ray.nodes()) <= {len(workers)}:
            time.sleep(0.2)
    " """)
