"""Dates as people and spreadsheets spell them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.compute as pc

_PLAIN = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d/%b/%Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
)
_DAY_FIRST, _MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
_FORMS = {
    True: (*_PLAIN, *_DAY_FIRST, "%d.%m.%Y"),
    False: (*_PLAIN, *_MONTH_FIRST, "%m.%d.%Y"),
    None: (*_PLAIN, *_DAY_FIRST, *_MONTH_FIRST, "%d.%m.%Y"),  # dots go with the day first
}
_TWELVE_HOURS = re.compile(r"(0?[1-9]|1[0-2])(:[\d:.]+)\s*([AP])M", re.IGNORECASE)
_DAY_AND_TIME = r"(?s)^\s*(?P<day>.*?)(?:(?:,?\s+|T)(?P<time>\d\d?:\d\d.*?))?\s*$"


def is_dated(kind: pa.DataType) -> bool:
    return bool(pa.types.is_date(kind) or pa.types.is_timestamp(kind))


def in_iso(texts: pa.Array, day_first: bool | None) -> pa.Array:
    """Rewrite each date in ISO 8601. An ambiguous or unknown one stays as it is."""
    days, times = pc.extract_regex(texts, _DAY_AND_TIME).flatten()
    days = _each_distinct(days, partial(_iso_day, day_first=day_first))
    return pc.binary_join_element_wise(days, _each_distinct(times, _iso_time), "")


def is_ambiguous(text: str) -> bool:
    """Whether it is one date with the day first, and another with the month first."""
    texts = pa.array([text], pa.string())
    spellings = {in_iso(texts, day_first)[0].as_py() for day_first in _FORMS}
    return len(spellings) == len(_FORMS)


def _each_distinct(texts: pa.Array, respell: Callable[[str], str]) -> pa.Array:
    encoded = texts.dictionary_encode()
    respelled = pa.array(map(respell, encoded.dictionary.to_pylist()), pa.string())
    return respelled.take(encoded.indices)


@lru_cache(1 << 16)
def _iso_day(text: str, day_first: bool | None) -> str:
    meanings = set()
    for form in _FORMS[day_first]:
        with suppress(ValueError):
            meanings.add(datetime.strptime(text, form))
    return meanings.pop().date().isoformat() if len(meanings) == 1 else text


def _iso_time(text: str) -> str:
    """The time in ISO 8601, after a space.

    Only the hour changes, so a fraction keeps its digits.
    """
    if clock := _TWELVE_HOURS.fullmatch(text):
        hour, rest, half = clock.groups()
        text = f"{int(hour) % 12 + 12 * (half in 'Pp')}{rest}"
    return text and (f" 0{text}" if text[1] == ":" else f" {text}")
