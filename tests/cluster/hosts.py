"""Machines for `ray up`, made of namespaces: each has its own network, processes, home and /tmp.

They share a bridge in the launcher's namespace. No host has a route to anywhere else.
"""

import re
import shlex
import shutil
import site
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import yaml

from benchmarks.harness import namespaces
from benchmarks.harness.namespaces import HOME, address_of

CHECKOUT = Path(__file__).parents[2]

_SETUP = f"""
mkdir /run/sshd
mount --bind "$FOLDER/passwd" /etc/passwd
for needed in {{needed}}; do
    mkdir -p "$FOLDER$needed"
    mount --bind "$needed" "$FOLDER$needed"
done
mount --rbind "$FOLDER/tmp" /tmp
/usr/sbin/sshd -f {HOME}/.ssh/sshd_config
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


class Host(namespaces.Host):
    """A host with a copy of `home`, a /tmp of its own and sshd."""

    def __init__(self, folder, address, home):
        shutil.copytree(home, folder / "home", symlinks=True)
        (folder / "tmp").mkdir()
        (folder / "passwd").write_text(
            f"root:*:0:0::{HOME}:/bin/bash\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        needed = {sys.prefix, sys.base_prefix, str(CHECKOUT)}
        hidden = sorted(path for path in needed if path.startswith("/tmp/"))
        super().__init__(folder, address, setup=_SETUP.format(needed=shlex.join(hidden)))

    def fail(self, script):
        """The two outputs of a script that must fail."""
        process = self.start(script)
        outputs = process.communicate(timeout=120)
        assert process.returncode, outputs
        return outputs

    def cut(self):
        """Drop every packet to and from other hosts, with no word to either side."""
        self.run("""nft 'table inet cut {
            chain in { type filter hook input priority 0; iifname eth0 drop; }
            chain out { type filter hook postrouting priority 0; oifname eth0 drop; }
        }'""")


@contextmanager
def network(folder):
    """The launcher, from which `ray up` is run, and three hosts."""
    make_home(folder / "image")
    with ExitStack() as stack:
        hosts = []
        for number, name in enumerate(["launcher", "first", "second", "third"], 1):
            hosts.append(Host(folder / name, address_of(number), folder / "image"))
            stack.callback(hosts[-1].power_off)
        launcher, *others = hosts
        launcher.run("echo 'PATH=~/.rayreduce/venv/bin:$PATH' >> ~/.bashrc")
        launcher.bridge(*others)
        yield hosts


def ray_up(launcher, head, workers, exports="", head_options=""):
    """Start the shipped cluster.yaml on these hosts, and wait until all have joined."""
    text = (CHECKOUT / "cluster.yaml").read_text()
    text = re.sub(r"ray==\S+", f"ray=={version('ray')}", text)  # the one that the hosts have
    config = yaml.safe_load(text.replace("    END\n", f"    {exports}\n    END\n"))
    config["provider"] |= {"head_ip": head.address, "worker_ips": [w.address for w in workers]}
    config["head_start_ray_commands"][-1] += f" {head_options}"
    config["auth"]["ssh_user"] = "root"
    (launcher.home / "cluster.yaml").write_text(yaml.safe_dump(config))
    launcher.run(f"cd {CHECKOUT}; ray up -y ~/cluster.yaml")
    head.run(f"""python -c "if True:
        import ray, time
        ray.init()
        while sum(node['Alive'] for node in ray.nodes()) <= {len(workers)}:
            time.sleep(0.2)
    " """)
