import pytest
from servers import free_port

from rayreduce.fs import reaching
from rayreduce.fs.stores.s3 import S3Store


def test_a_node_never_asks_amazon_for_the_bucket_of_another_server(monkeypatch):
    asked = []
    monkeypatch.setattr(S3Store, "probe", lambda _, location: asked.append(location))
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    location = "s3://key:secret@bucket/logs"
    assert "would go to Amazon" in reaching.obstacle(location, "http://127.0.0.1:9000")
    assert not asked
    assert reaching.obstacle(location) is None and asked == [location]


@pytest.mark.long
def test_a_store_that_is_down_is_an_obstacle_and_a_wrong_name_is_not(s3, monkeypatch):
    assert reaching.obstacle(f"{s3.root}/missing") is None
    assert reaching.obstacle("s3://no-such-bucket/logs") is None
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda _: None)
    assert "Could not connect" in reaching.obstacle(f"{s3.root}/logs")
