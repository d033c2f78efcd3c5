"""Secrets with a recognisable shape: the login of a URL, and tokens of well-known services."""

import re
from collections.abc import Iterator

from rayreduce.masking.named import Span, named_secrets

# Each key is a literal prefix, which is much faster to find than a pattern. Its value matches the
# rest. The secret is the pattern's group if it has one, or else the whole match. To stay linear,
# no pattern may scan far ahead and then fail at many starting points.
_TOKENS = {
    "AKIA": r"[A-Z0-9]{16}\b",  # AWS
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{35}",  # Google
    "ya29.": r"[\w.-]{20,}",
    "gh": r"[pousr]_[A-Za-z0-9]{30,}",  # GitHub
    "github_pat_": r"\w{30,}",
    "glpat-": r"[\w-]{20,}",  # GitLab
    "hf_": r"[A-Za-z0-9]{30,}",  # Hugging Face
    "npm_": r"[A-Za-z0-9]{30,}",
    "pypi-AgE": r"[\w-]{30,}",
    "sk-": r"(?:(?:proj|ant|svcacct|admin)-[\w-]{20,}|[A-Za-z0-9]{32,})",  # OpenAI, Anthropic
    "sk_live_": r"[A-Za-z0-9]{16,}",  # Stripe
    "rk_live_": r"[A-Za-z0-9]{16,}",
    "xox": r"[abeprs]-[A-Za-z0-9-]{10,}",  # Slack
    "hooks.slack.com/services/": r"([\w/]{20,})",
    "eyJ": r"(?<![\w-]eyJ)[\w-]{8,}+\.[\w-]{8,}+[\w.-]*",  # a JSON Web Token
    "Bearer ": r"([\w.~+/=-]{16,})",
    "PRIVATE KEY-----": r"(?:\s|\\[rn]){1,20}+([\w+/=]{16,}+(?:(?:\s|\\[rn]){1,20}+[\w+/=]++)*+)",
    "auth=(": r"""["'][^"'\n]{0,100}["'], ?["']([^"'\n]{1,200})""",  # as `requests` takes it
    "-u ": r"""(?<!\w-u )["']?[\w.@-]{1,100}:(?!//)([^\s"']+)""",  # as `curl` does
    "jdbc:oracle:": r"\w{1,10}:[\w$#]{1,100}/([^\s@]{1,200})@",
    "mysql": r"(?:dump|admin)?(?: [^\s|;&]{1,100}+){0,10}? -p([^\s\"']+)",
    "--user ": r"""["']?[\w.@-]{1,100}:([^\s"']+)""",
}

# A pasted password may hold an unescaped "/" or "@". It ends at the last "@" of its field.
_FIELD_ENDS = r",;|'\\?#"
_IN_URL = r'(?!://)[^\s"<>@'
_LOGIN = (
    rf"://(?:([\w.~%+@$!-]{{0,256}}+):((?:{_IN_URL}])*+(?:@(?:{_IN_URL}{_FIELD_ENDS}])*+(?=@))*+)"
    r"|[\w.~%+=-]++)@"
)


def shaped_secrets(text: str) -> Iterator[Span]:
    """The spans of the secrets in `text`. They are unordered, and may overlap."""
    yield from named_secrets(text)
    for login in logins(text):
        yield login.start() + len("://"), login.end() - len("@")
    for beginning, rest in _TOKENS.items():
        if beginning in text:
            for found in re.finditer(re.escape(beginning) + rest, text):
                yield found.span(found.lastindex or 0)


def logins(text: str) -> Iterator[re.Match[str]]:
    """The logins of URLs. The groups are the user and the password, or None for a bare token."""
    if "://" in text and "@" in text:
        yield from (found for found in re.finditer(_LOGIN, text) if not _is_host_and_port(found))


def _is_host_and_port(login: re.Match[str]) -> bool:
    """Whether it only looks like a login, as in http://host:80/ann@example.com."""
    if not (port := re.match(rf"\d{{1,5}}(?=[/{_FIELD_ENDS}])", login[2] or "")):
        return False
    rest = login[2][port.end() :]
    is_web = login.string.endswith(("http", "https"), 0, login.start())
    return is_web or "." in login[1] or not re.fullmatch(rf"/[^/{_FIELD_ENDS}]*", rest)
