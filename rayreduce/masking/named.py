"""Secrets that follow their name: in a dict, a header, a query, a command or a line of code."""

import re
import string
from collections.abc import Iterator
from functools import lru_cache

from rayreduce.masking.names import CLUES, Kind, is_secret_variable, kind_of

Span = tuple[int, int]

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_LONGEST_NAME = 80
_QUOTE = r"""\\{0,3}["']"""  # escaped, in JSON that is inside a string
_AFTER_CLUE = (
    rf"[a-z0-9_.-]{{0,{_LONGEST_NAME}}}+(?P<separator>"
    rf"(?:{_QUOTE}\]?)?(?:: str(?= ?=))?[ \t]{{0,40}}+(?:=>|=(?!=)|:(?!:))[ \t]{{0,40}}+"
    r"|>(?=[^<\n]{1,200}+</)"
    r"|</name>\s{0,40}+<value>"
    rf"|{_QUOTE}, ?(?=b?{_QUOTE})"
    r"| (?!-))"
)
_OPENING = re.compile(rf"[bru]?({_QUOTE})")
_SCHEME = r"(?i:(?:basic|bearer|token|digest|negotiate|apikey|oauth|aws4-hmac-sha256) )?"

# Only this many characters decide whether a value is a secret, so a long harmless one is cheap.
_CHECKED_LENGTH = 100
_NO_VALUE = r"(?i:none|null|true|false|str|\**)|[(\[{].*|<\w+"
_CODE = r"[a-z_][a-z_.]*[(\[]"
_WORD = r"[^\W\d]{1,20}|[\d.]{1,8}|.{1,5}"
_RANDOM = r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z0-9_%+/=-]{20,}"
_NOTHING = ""
_VARIABLE = r"[A-Z][A-Z\d]*_[A-Z\d_]+"


def named_secrets(text: str) -> Iterator[Span]:
    lower = text.replace("İ", "I").lower()  # lower() would make İ two characters, and shift spans
    for clue in CLUES:
        if (position := lower.find(clue)) < 0:
            continue
        pattern = re.compile(clue + _AFTER_CLUE)
        while found := pattern.search(lower, position):
            position = found.end()
            if span := _secret_after(text, *found.span("separator")):
                yield span
                position = span[1]


def _secret_after(text: str, name_end: int, start: int) -> Span | None:
    before = text[max(name_end - 2 * _LONGEST_NAME, 0) : name_end]
    lead = before.rstrip(_NAME_CHARACTERS)
    name, separator = before[len(lead) :], text[name_end:start]
    is_option = name.startswith("-")
    if separator == " " and not is_option:
        return None
    if separator == ">" and not lead.endswith("<"):
        return None
    if "," in separator and not (is_option or lead[-2:-1] == "("):  # a list of column names
        return None

    in_query = separator == "=" and lead.endswith(("?", "&", ";"))
    if (harmless := _harmless_values(name, in_query)) is None:
        return None
    opening = _OPENING.match(text, start)
    quote, first = (opening[1], opening.end()) if opening else ("", start)
    is_header = name.lower().endswith(("authorization", "cookie"))
    if is_header and (scheme := re.compile(_SCHEME).match(text, first)):
        first = scheme.end()
    value = re.compile(_value_pattern(quote, separator, in_query, is_header))
    if not (beginning := value.match(text, first, first + _CHECKED_LENGTH)):
        return None
    if harmless.fullmatch(beginning[0]):
        return None
    if not quote and _is_code(beginning[0], name, text[beginning.end() : beginning.end() + 1]):
        return None

    if not quote and separator[0] in "'\"" and re.fullmatch(r"\d{1,3}", beginning[0]):
        return None  # a word count, as in {'password': 12}

    end = (value.match(text, first) or beginning).end()
    if "," in separator and not is_option and not text.startswith(f"{quote})", end):
        return None
    if quote and separator == "=" and text.startswith(quote, end):
        return start, end + len(quote)
    return first, end


def _value_pattern(quote: str, separator: str, in_query: bool, is_header: bool) -> str:
    """A quoted value may lack its closing quote, where a line was cut."""
    if len(quote) > 1:
        return rf"(?:(?!{re.escape(quote)}).)++"
    if quote:
        return rf"(?:[^{quote}\\\n]|\\.)++"
    if separator == ">" or separator.endswith("<value>"):
        return r"[^<\n]++"
    if in_query:
        return r"""[^\s&;"'<>]++"""
    if is_header:
        return r"""[^\r\n"']++"""
    # A password may contain punctuation, but punctuation at its end is not part of it.
    return r"""(?:[^\s"',;)}&]|[,;)}&](?![\s"',;)}]|$|[\w.-]{1,40}=))++"""


def _is_code(value: str, name: str, following: str) -> bool:
    """Whether an unquoted value only says where the secret is, or that there is none."""
    if re.fullmatch(_NO_VALUE, value) or re.fullmatch(r"\$\{?[A-Z_]+", value):
        return True
    if re.fullmatch(_CODE, value) and following in ("'", '"', ")"):
        return True
    return "." in value and value.rpartition(".")[2] == name  # as in password=args.password


@lru_cache(1024)
def _harmless_values(name: str, in_query: bool) -> re.Pattern[str] | None:
    """A pattern for the values that are not secret under this name. None if all are harmless."""
    if name in ("PWD", "OLDPWD"):
        return re.compile("/.*")
    kind, is_given = kind_of(name), in_query or name.startswith("-")
    if kind is Kind.SECRET or (kind is Kind.TOKEN and is_given):
        return re.compile(_NOTHING)
    if kind is Kind.SIGNATURE and in_query:
        return re.compile(_NOTHING)
    if re.fullmatch(_VARIABLE, name) and is_secret_variable(name):
        return re.compile(".{1,5}")
    if kind is Kind.KEY and is_given:
        return re.compile(f"(?!{_RANDOM}$).*")
    return re.compile(_WORD) if kind is Kind.TOKEN else None
