"""The manual's steps for TLS, for copying files to and fro, and for a head that is lost."""

import shutil

import pytest
from cluster.hosts import network, ray_up

pytestmark = pytest.mark.cluster

TLS = (
    "export RAY_USE_TLS=1 RAY_TLS_CA_CERT=~/tls/ca.crt "
    "RAY_TLS_SERVER_KEY=~/tls/node.key RAY_TLS_SERVER_CERT=~/tls/node.crt"
)


def certify(launcher, hosts):
    request = "openssl req -x509 -newkey rsa:3072 -nodes -days 365"
    launcher.run(f"mkdir tls; {request} -subj /CN=rayreduce -keyout ca.key -out tls/ca.crt")
    for host in hosts:
        launcher.run(
            f"{request} -subj /CN=node -keyout tls/node.key -out tls/node.crt "
            "-CA tls/ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE "
            f"-addext subjectAltName=IP:{host.address},IP:127.0.0.1,DNS:localhost"
        )
        shutil.copytree(launcher.home / "tls", host.home / "tls")


def test_a_cluster_with_tls_keeps_its_files_under_a_new_head(tmp_path):
    with network(tmp_path) as (launcher, first, second, third):
        certify(launcher, [first, second, third])
        ray_up(launcher, first, [second, third], TLS)
        launcher.run("""
            mkdir books; echo to be or not to be > books/hamlet
            ray rsync-up cluster.yaml books/ '~/books/'
        """)
        first.run("rayreduce fs put books rrfs:///books")
        handshake = f"openssl s_client -connect {first.address}:6379 -alpn h2 2>&1 || true"
        assert "issuer=CN=rayreduce" in second.run(handshake).replace(" ", "")

        first.power_off()
        ray_up(launcher, second, [third], TLS)
        second.run("""
            rayreduce run wordcount rrfs:///books rrfs:///counts
            rayreduce fs get rrfs:///counts counts
        """)
        launcher.run("ray rsync-down cluster.yaml '~/counts/' counts/")
        assert (launcher.home / "counts/part-00000").read_text() == "be\t2\nnot\t1\nor\t1\nto\t2\n"
