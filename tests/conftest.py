"""Settings for every test: a home of their own, no cluster, no call to the outside."""

import os

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ.pop("RAY_ADDRESS", None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYREDUCE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(params=["inline", "ray"])
def runner(request):
    return request.param
