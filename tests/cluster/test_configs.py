from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["cluster.yaml", "examples/aws-cluster.yaml"])
def test_it_fits_rays_schema_and_is_closed(name):
    config = yaml.safe_load((CHECKOUT / name).read_text())
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"
    assert "--disable-usage-stats" in config["head_start_ray_commands"][-1]


def test_the_aws_file_starts_ray_as_the_tested_one_does():
    tested, aws = (
        yaml.safe_load((CHECKOUT / name).read_text())
        for name in ("cluster.yaml", "examples/aws-cluster.yaml")
    )
    assert aws["setup_commands"][1:] == tested["setup_commands"]
    for key in ("head_start_ray_commands", "worker_start_ray_commands", "file_mounts"):
        assert aws[key] == tested[key]
