"""What the name of a variable, a setting or a field says of its value."""

import re
from enum import Enum, auto
from functools import lru_cache

CLUES = (
    *("pass", "pw", "secret", "token", "key", "credential", "auth", "cookie", "sig"),
    *("dsn", "webhook"),
)
"""Every name that `kind_of` or `is_secret_variable` treats as secret contains one of these."""

_SECRET_PARTS = ("PASSWORD", "PASSWD", "PASSPHRASE", "SECRET", "CREDENTIAL", "APIKEY", "AUTHTOKEN")
_SECRET_WORDS = {"TOKEN", "KEY", "PASS", "PWD", "PW", "AUTH", "COOKIE", "DSN", "WEBHOOK"}
_NOT_SECRET = (  # as in AWS_WEB_IDENTITY_TOKEN_FILE and SORT_KEY
    r"^(OLD)?PWD$|_(FILE|PATH|DIR|DIRECTORY|SOCK|MODE|TYPE|METHOD|COLUMN|FIELD|LIMIT)$"
    r"|^(SORT|JOIN|GROUP|PARTITION)_KEY$"
)


class Kind(Enum):
    ORDINARY = auto()
    SECRET = auto()
    """Such as `password`: any value is a secret."""
    TOKEN = auto()
    """Such as `token`: a secret unless the value is a plain word, as in text processing."""
    SIGNATURE = auto()
    """Such as `sig`: a secret only in a URL's query."""
    KEY = auto()
    """Such as `key`: usually a record's key, and a secret only if it looks random."""


_PATTERNS = {
    Kind.SECRET: (
        r"(password|passwd|passphrase|secret|credentials?|pwd|authorization"
        r"|(secret|api|access|private|account|signing|encryption|master|subscription)_?key"
        r"|(access|auth|api|session|refresh|bearer|security|private)_?token"
        r"|(db|user|admin|smtp)_?pass)(_(hash|id|base|value|confirmation))?$|_account_key_"
    ),
    Kind.TOKEN: r"token$|(^|_)(auth|cookie)$",
    Kind.SIGNATURE: r"(^|_)(sig|signature|key_?id|pass)$",
    Kind.KEY: r"(^|_)key$",
}


@lru_cache(1024)
def is_secret_variable(name: str) -> bool:
    """Matches more names than `kind_of`, since an environment holds settings and not records."""
    name = name.upper().replace("-", "_")
    if re.search(_NOT_SECRET, name):
        return False
    return not _SECRET_WORDS.isdisjoint(name.split("_")) or any(p in name for p in _SECRET_PARTS)


@lru_cache(1024)
def kind_of(name: str) -> Kind:
    """Judged by its last words, in any style: `fs.s3a.secret.key`, `X-Api-Key`, `accessToken`."""
    words = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    found = (kind for kind, pattern in _PATTERNS.items() if re.search(pattern, words))
    return next(found, Kind.ORDINARY)
