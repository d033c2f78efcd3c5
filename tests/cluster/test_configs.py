import re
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


S3_CALLS = {
    "s3:ListBucket": {"list_objects_v2"},
    "s3:GetObject": {"get_object", "head_object"},
    "s3:PutObject": {
        "put_object",
        "upload_part",
        "upload_part_copy",
        "create_multipart_upload",
        "complete_multipart_upload",
    },
    "s3:DeleteObject": {"delete_object", "delete_objects"},
    "s3:ListMultipartUploadParts": {"list_parts"},
    "s3:AbortMultipartUpload": {"abort_multipart_upload"},
}


def test_the_aws_roles_allow_just_the_s3_calls_that_are_made():
    code = "".join(file.read_text() for file in CHECKOUT.glob("rayreduce/fs/stores/*.py"))
    assert set(re.findall(r'\.ask\(\s*"(\w+)"', code)) == set().union(*S3_CALLS.values())
    roles = (CHECKOUT / "examples/aws-roles.yaml").read_text()
    assert set(re.findall(r"\bs3:\w+", roles)) == S3_CALLS.keys()


@pytest.mark.long
def test_the_aws_nodes_have_roles_that_reach_the_bucket(monkeypatch):
    """The template is deployed to moto, which checks its shape and not what it allows."""
    import boto3
    from moto import mock_aws
    from servers import KEYS

    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    nodes = yaml.safe_load((CHECKOUT / "examples/aws-cluster.yaml").read_text())
    with mock_aws():
        iam, rights = boto3.client("iam", "us-east-1"), {}
        boto3.client("cloudformation", "us-east-1").create_stack(
            StackName="rayreduce",
            TemplateBody=(CHECKOUT / "examples/aws-roles.yaml").read_text(),
            Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "logs"}],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        for kind, node in nodes["available_node_types"].items():
            name = node["node_config"]["IamInstanceProfile"]["Name"]
            [role] = iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]
            role = {"RoleName": role["RoleName"]}
            names = iam.list_role_policies(**role)["PolicyNames"]
            rights[kind] = str([iam.get_role_policy(**role, PolicyName=each) for each in names])
    assert all("arn:aws:s3:::logs/*" in each and "s3:PutObject" in each for each in rights.values())
    assert "iam:PassRole" in rights["head"] and "role/rayreduce-worker" in rights["head"]
    assert "ec2:" not in rights["worker"] and "iam:" not in rights["worker"]
