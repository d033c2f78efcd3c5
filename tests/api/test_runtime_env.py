import pytest
from ray.runtime_env import RuntimeEnv

import rayreduce as rr


def test_each_of_rays_keys_is_accepted():
    assert rr.Job(runtime_env=dict.fromkeys(RuntimeEnv.known_fields)).runtime_env


def test_another_key_needs_a_plugin(monkeypatch):
    with pytest.raises(rr.RayReduceError, match=r"no key 'vault'.*RAY_RUNTIME_ENV_PLUGINS"):
        rr.Job(runtime_env={"vault": {}})
    monkeypatch.setenv("RAY_RUNTIME_ENV_PLUGINS", '[{"class": "site.Vault"}]')
    assert rr.Job(runtime_env={"vault": {}}).runtime_env
