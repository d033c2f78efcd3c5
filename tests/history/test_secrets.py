import pytest

from rayreduce.history.secrets import Redactor, environment_secrets


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("postgresql://ann:hunter2@db/shop", "postgresql://***@db/shop"),
        ("'s3://AKIA:a/b+c@bucket/x' failed", "'s3://***@bucket/x' failed"),
        ("mysql://ann:p@ss@db/shop", "mysql://***@db/shop"),
        ("mysql://ann@server:p/ss@db/shop", "mysql://***@db/shop"),
        ("mysql://ann:2024/ss@db/shop", "mysql://***@db/shop"),
        ("/f?accessToken=a&api_key=b&KeyId=c", "/f?accessToken=***&api_key=***&KeyId=***"),
        ("redis://:hunter2@cache", "redis://***@cache"),
        ("https://ghp_abc@example.com/r", "https://***@example.com/r"),
        (
            "https://h/f?part=1&X-Amz-Signature=f00&x=2",
            "https://h/f?part=1&X-Amz-Signature=***&x=2",
        ),
        ("https://h/f?sig=a%2Fb", "https://h/f?sig=***"),
        ("host=db password=hunter2 user=ann", "host=db password=*** user=ann"),
        ("connect(password='hunter 2')", "connect(password=***)"),
        ("Server=db;PWD=hunter2;UID=ann", "Server=db;PWD=***;UID=ann"),
        ("Authorization: Bearer abcdefgh.12345678", "Authorization: Bearer ***"),
        ("LC_ALL=C.UTF-8\nAPI_TOKEN=abc123\n", "LC_ALL=C.UTF-8\nAPI_TOKEN=***\n"),
        ("environ({'API_TOKEN': 'abc123'})", "environ({'API_TOKEN': '***'})"),
        ("bad \udcff name", "bad \\udcff name"),
    ],
)
def test_secrets_are_known_by_their_shape(text, kept):
    assert Redactor()(text) == kept


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/logs/ann@example.com/part-0",
        "http://host:8080/page and ann@example.com",
        '{"url":"http://host:80/x","mail":"ann@example.com"}',
        "http://host:8080/users/ann@example.com",
        "https://example.com?mail=ann@example.com",
        "https://example.com,ann@example.com",
        "/search?keyword=shoes&author=twain&design=plain",
        "KEY=customer SORT_KEY=customer",
        "for token in tokens: key=token.lower()",
    ],
)
def test_other_text_is_kept(text):
    assert Redactor()(text) == text


def test_the_environment_gives_secrets_by_name_and_by_url():
    environ = {
        "AWS_SECRET_ACCESS_KEY": "wJal/rXUtn",
        "PGPASSWORD": "back\\slash",
        "GITHUB_TOKEN": "ghp_123456",
        "SIGNING_KEY": "first line\nsecond line",
        "DATABASE_URL": "postgresql://ann:open%20sesame@db/shop",
        "TOKENIZERS_PARALLELISM": "disabled",
        "SSH_AUTH_SOCK": "/run/agent",
        "PWD": "/home/ann",
        "USE_AUTH": "1",
        "SORT_KEY": "customer",
        "AUTH_METHOD": "kerberos",
        "POSTGRES_PASSWORD": "postgres",
    }
    redact = Redactor(environment_secrets(environ))
    for secret in ("wJal/rXUtn", "wJal%2FrXUtn", "back\\\\slash", "second line", "open sesame"):
        assert redact(f"<{secret}>") == "<***>"
    assert redact("postgresql refused postgres") == "postgresql refused ***"
    plain = "disabled /run/agent /home/ann 1 customer kerberos"
    assert redact(plain) == plain
