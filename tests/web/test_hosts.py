"""A cluster's pages, served by a node that is not the head, to a browser on a third host."""

import secrets
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from benchmarks.harness.namespaces import HOME, PATH, Host, address_of
from benchmarks.history import chromium

pytestmark = [pytest.mark.cluster, pytest.mark.system]
expect.set_options(timeout=120_000)

SECRET = "only-in-the-workers-ray"
ENVIRON = {
    "PATH": f"{Path(sys.executable).parent}:{PATH}",
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "TMPDIR": f"{HOME}/tmp",
    "RAYREDUCE_HOME": f"{HOME}/rayreduce",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
SCRIPT = """
import io, os, sys
import rayreduce as rr

def mapper(offset, line):
    print("logging in with", os.environ["NODE_PASSWORD"])
    yield line, 1

rr.fs.put(io.BytesIO(b"to be"), "rrfs:///line")
print(rr.Job(mapper, rr.Sum()).run("rrfs:///line", "rrfs:///counts").id)
"""


def start_ray(head, worker):
    # Without this file, Ray's head asks the cloud's metadata service where it is.
    (head.home / "ray_bootstrap_config.yaml").write_text("{}")
    start = "ray start --disable-usage-stats --object-store-memory=200000000"
    head.run(
        f"{start} --node-ip-address={head.address} --num-cpus=0 --head --include-dashboard=false"
    )
    worker.run(
        f"NODE_PASSWORD={SECRET} {start} --node-ip-address={worker.address} --num-cpus=1 "
        f"--address={head.address}:6379"
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    with ExitStack() as stack:
        hosts = []
        for number, name in enumerate(["laptop", "head", "worker"], 1):
            hosts.append(
                Host(folder / name, address_of(number), setup="mkdir ~/tmp", environ=ENVIRON)
            )
            stack.callback(hosts[-1].power_off)
        laptop, head, worker = hosts
        laptop.bridge(head, worker)
        start_ray(head, worker)
        (head.home / "nightly.py").write_text(SCRIPT)
        job = head.run("RAY_ADDRESS=auto python nightly.py").split()[-1]

        ui = f"ui --host {worker.address} --address {head.address}:6379"
        server = worker.start(f"exec python -m rayreduce {ui}", stderr=None)
        stack.callback(server.communicate)
        stack.callback(worker.power_off)
        url, _, token = server.stdout.readline().split()[-1].partition("/?token=")

        enter = [
            shutil.which("nsenter"),
            f"--target={laptop.pid}",
            "--net",
            shutil.which("chromium"),
        ]
        (program := folder / "chromium").write_text(f'#!/bin/sh\nexec {shlex.join(enter)} "$@"\n')
        program.chmod(0o755)
        browser = stack.enter_context(chromium(str(program), worker.address))
        yield SimpleNamespace(
            browser=browser, url=url, token=token, job=job, server=server, head=head, worker=worker
        )


@pytest.fixture
def page(site):
    page = site.browser.new_page(base_url=site.url)
    page.set_default_timeout(120_000)
    yield page
    page.close()


def test_the_token_is_needed_and_keeps_a_deep_link(site, page):
    assert site.url == f"http://{site.worker.address}:50030"
    link = f"/jobs/{site.job}/attempts?only=map"
    assert page.goto(link).status == 401
    assert "nightly" not in page.content()
    page.goto(f"{link}&token={site.token}")
    expect(page).to_have_url(site.url + link)
    expect(page.locator("#attempts tbody tr").first).to_contain_text("s0-map-00000-0")
    page.get_by_role("link", name="Block store").click()
    page.get_by_role("button", name="Check now").click()
    expect(page.locator("#health .state")).to_have_text("healthy")
    expect(page.locator("#files")).to_contain_text("counts/")


def test_the_heads_history_is_shown_without_another_nodes_secret(site, page):
    page.goto(f"/?token={site.token}")
    page.get_by_role("link", name="nightly").click()
    expect(page.locator("#timeline")).to_contain_text(site.worker.address)
    expect(page.locator("#text-s0-map-00000-0")).to_have_text("logging in with ***")
    assert SECRET not in page.content()
    for name in ("Download all", "Save as a report"):
        with page.expect_download() as download:
            page.get_by_role("link", name=name).click()
        saved = download.value.path().read_text()
        assert "logging in with ***" in saved
        assert SECRET not in saved
    assert not (site.worker.home / "rayreduce/history").exists()


def test_the_server_outlives_its_cluster_and_finds_it_again(site, page):
    page.goto(f"/?token={site.token}")
    expect(page.locator("#jobs")).to_contain_text(site.job)
    for host in site.head, site.worker:
        host.run("ray stop --force")  # it sees only that host's processes
    expect(page.locator("#cluster")).to_contain_text(f"cluster at {site.head.address}:6379")
    expect(page.locator("#jobs")).not_to_contain_text(site.job)
    assert page.goto("/store").status == 503
    assert page.goto(f"/jobs/{site.job}").status == 503

    start_ray(site.head, site.worker)
    expect(page.locator("h1")).to_have_text("nightly")
    expect(page.locator("#cluster")).to_be_hidden()
    assert site.server.poll() is None
