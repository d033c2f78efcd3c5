"""A session in a real Jupyter kernel."""

import os
from pathlib import Path

import pytest

pytestmark = pytest.mark.long


@pytest.fixture
def kernel(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.ip = str(tmp_path / "k")
    manager.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    manager.talk = manager.blocking_client()
    manager.talk.start_channels()
    try:
        manager.talk.wait_for_ready(60)
        yield manager
    finally:
        manager.talk.stop_channels()
        if manager.has_kernel:
            manager.shutdown_kernel(now=True)


def cell(kernel, code, typed=()):
    """What it prints, or the name of what it raises."""
    shown, answers = [], iter(typed)
    reply = kernel.talk.execute_interactive(
        code,
        timeout=120,
        allow_stdin=True,
        output_hook=lambda message: shown.append(message["content"].get("text", "")),
        stdin_hook=lambda _: kernel.talk.input(next(answers)),
    )
    return reply["content"].get("ename") or "".join(shown).strip()


SETUP = """
import pandas as pd, rayreduce as rr

class Unpriced(Exception):
    pass

def takings(_, sale):
    if sale["amount"] < 0:
        raise Unpriced(sale["city"])
    yield sale["city"], sale["amount"]

job = rr.Job(takings, rr.Sum())
sales = pd.DataFrame({"city": ["Oslo", "Lima", "Oslo"], "amount": [3, 4, 5]})
faulty = sales.assign(amount=[3, -4, 5])
"""


def test_a_dataframe_in_and_out_with_a_post_mortem_between(kernel):
    assert cell(kernel, SETUP) == ""
    assert cell(kernel, "print(job.preview(sales, 1))") == "[('Oslo', 3)]"
    assert cell(kernel, "job.run(faulty)") == "JobFailed"
    assert "LIMA" in cell(kernel, "%debug", ["p sale['city'].upper()", "q"])
    assert "LIMA" in cell(kernel, "import pdb; pdb.pm()", ["p sale['city'].upper()", "q"])

    assert cell(kernel, "job.run(faulty, runner='ray')") == "JobFailed"
    assert cell(kernel, "import sys; print(type(sys.last_value.__cause__) is Unpriced)") == "True"
    cell(kernel, "result = await job.submit(sales, runner='ray')")
    assert cell(kernel, "print(result.to_pandas().values.tolist())") == "[['Lima', 4], ['Oslo', 8]]"

    output = Path(cell(kernel, "print(result.output)"))
    assert output.is_dir()
    kernel.shutdown_wait_time = 60
    kernel.shutdown_kernel()
    assert not output.parent.exists()
