import json
import re
import sys

import pytest
from helpers import total, write
from hypothesis import given
from hypothesis import strategies as st

import rayreduce as rr
from rayreduce.errors import brief
from rayreduce.history.secrets import Redactor, environment_secrets
from rayreduce.masking.shortening import beginning, ending, shortened

TOKEN = "made" + "".join(f"{n:03}Up" for n in range(60))


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("postgresql://ann:hunter2@db/shop", "postgresql://***@db/shop"),
        ("'s3://AKIA:a/b+c@bucket/x' failed", "'s3://***@bucket/x' failed"),
        ("mysql://ann:p@ss@db/shop", "mysql://***@db/shop"),
        ("mysql://ann@server:p/ss@db/shop", "mysql://***@db/shop"),
        ("mysql://ann:2024/ss@db/shop", "mysql://***@db/shop"),
        ("/f?accessToken=a&api_key=b&KeyId=c", "/f?accessToken=***&api_key=***&KeyId=***"),
        ("mysql -u ann -phunter2 shop", "mysql -u ann -p*** shop"),
        ("<password>hunter 2</password>", "<password>***</password>"),
        ("jdbc:oracle:thin:ann/hunter2@db:1521", "jdbc:oracle:thin:ann/***@db:1521"),
        ("{'password': 17, 'the': 200}", "{'password': 17, 'the': 200}"),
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
        ("mysql://ann:pw@db/shop,bob@example.com", "mysql://***@db/shop,bob@example.com"),
        ("İ password: hunter2, İ", "İ password: ***, İ"),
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
        "'/search?key=shoes&page=2'",
        "postgresql://db:5432/shop,ann@example.com",
        "http://host:8080,ann@example.com",
        "https://example.com|12:30|ann@example.com",
        "hdfs://namenode:8020/users/ann@example.com",
        repr({"url": "http://host:80", "mail": "ann@example.com"}),
        repr("https://example.com\tann@example.com"),
        repr({"token": "walking", "key": "3f2a9c1e5b7d4f60a1b2c3d4e5f60718", "pass": "second"}),
        repr({"tokens": 120, "max_tokens": 4096, "secretary": "Ann", "password": None}),
        repr(["user", "password", "email"]),
        repr(("password", 17)),
        "KeyError: 'password'",
        'connect(password=os.environ["PGPASSWORD"], token=args.token)',
        "if password == given: password_file=/run/db",
        "PWD=/home/ann",
        "--key user_id --password-file /run/db",
        "mapreduce.map.output.key.class=org.apache.hadoop.io.Text",
        "risk-assessment-of-the-year-2026-in-full",
        "the secret garden",
        "pw=3 dsn=main",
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


@pytest.mark.parametrize(
    "shape",
    [
        "{'user': 'ann', 'password': '%s', 'port': 5432}",
        '{"clientSecret":"%s","n":1}',
        json.dumps(json.dumps({"password": "%s", "n": 1})),
        "{'token': b'%s'}",
        "db:\n  password: %s\n  port: 5432",
        "Authorization: Basic %s\nHost: example.com",
        "{'Authorization': 'Token %s'}",
        "X-Api-Key: %s",
        "Cookie: %s\n",
        "run --token %s --verbose",
        "['run', '--api-key', '%s', 'in.txt']",
        "run --password=%s in.txt",
        "curl -u ann:%s https://example.com",
        "-D fs.s3a.secret.key=%s -input in",
        "fs_s3a_secret_key=%s",
        "DB_PW=%s",
        "{'SENTRY_DSN': '%s'}",
        "ALERT_WEBHOOK=%s",
        "S3_KEY=%s",
        "fs.azure.account.key.shop.blob.core.windows.net=%s",
        "<name>fs.s3a.secret.key</name>\n<value>%s</value>",
        "AccountName=shop;AccountKey=%s;EndpointSuffix=example.com",
        "    client = connect(api_key=%s, retries=3)",
        '    PASSWORD = "%s"',
        '    password: str = "%s"',
        '    os.environ["API_TOKEN"] = "%s"',
        '    conf.set("fs.s3a.secret.key", "%s")',
        '    get(url, auth=("ann", "%s"))',
        "https://example.com/maps?key=%s&q=shoes",
        "-----BEGIN RSA PRIVATE KEY-----\n%s\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_named_secret_goes_and_the_text_around_it_stays(shape):
    assert Redactor()(shape % "made0Up1made2Up3made4Up5") == shape % "***"


@pytest.mark.parametrize(
    "token",
    [
        "AKIA" + "MADEUP00" * 2,
        "ghp_" + "madeUp" * 6,
        "sk-proj-" + "made-Up" * 6,
        "xoxb-" + "0000-madeUp" * 2,
        "eyJ" + ".".join(["madeUp00madeUp"] * 3),
    ],
)
def test_a_services_token_needs_no_name(token):
    assert Redactor()(f"got {token}, then") == "got ***, then"


@pytest.mark.long
@pytest.mark.parametrize(
    "unit",
    ["://a:", "://a:@", "token=", "key", "key=", "?key=", "eyJ", "-u a", "('secret', '", "made"],
)
def test_no_text_makes_the_search_start_over(unit):
    """In quadratic time, each of these would outlast the test run."""
    assert Redactor([TOKEN])(unit * 60_000 + "\npassword=hunter2").endswith("\npassword=***")


def test_a_token_that_other_code_has_cut_is_still_known():
    redact = Redactor([TOKEN, "postgresql://ann:hunter2@db/shop"])
    assert redact(f"<{TOKEN[:40]}...{TOKEN[-20:]}>") == "<***...***>"
    assert redact("postgresql://other/shop") == "postgresql://other/shop"


@given(st.integers(0, 80), st.integers(0, 80), st.integers(10, 60))
def test_no_cut_leaves_a_part_of_a_secret(before, after, limit):
    for secret in ("mysql://ann:%s@db", "password=%s", "Authorization: Basic %s\n"):
        text = f"{'a' * before} {secret % ('Z' * 70)} {'a' * after}"
        for cut in (beginning, ending, shortened):
            assert len(kept := cut(text, limit)) <= limit
            assert "Z" not in kept
        assert "Z" not in brief(text, limit) + brief(text.encode(), limit)


def pieces_stored(home, secret):
    stored = b"".join(path.read_bytes() for path in (home / "history").iterdir())
    return [piece for piece in re.findall("(?=(.{6}))", secret) if piece.encode() in stored]


def test_what_a_task_shortens_is_masked_first(tmp_path, home, monkeypatch):
    monkeypatch.setenv("MY_API_TOKEN", TOKEN)

    def mapper(_, line):
        if line == "bad":
            raise ValueError("." * 190 + TOKEN)
        yield "." * 90 + TOKEN, 1

    def reducer(key, values):
        rr.context().set_status("." * 992 + TOKEN)
        rr.counter("status", rr.context().status[-100:]).add()
        yield from total(key, values)

    job = rr.Job(mapper, reducer, max_bad_records=1)
    result = job.run(write(tmp_path / "in", "good\nbad\n"), tmp_path / "out", runner="inline")
    assert "***" in result.heavy_keys[0].key and "***" in result.bad_records[0]
    assert not pieces_stored(home, TOKEN)


def test_a_secret_on_a_command_line_is_known_without_its_name(tmp_path, home):
    script = "import sys; print('got', sys.argv[2], file=sys.stderr); sys.exit(1)"
    command = rr.Command([sys.executable, "-c", script, "--token", "made0Up1"])
    with pytest.raises(rr.JobFailed) as failed:
        rr.Job(command, max_attempts=1).run(
            write(tmp_path / "in", "a"), tmp_path / "out", runner="inline"
        )
    assert "got ***" in rr.Client().status(failed.value.job_id).error
    assert not pieces_stored(home, "made0Up1")
