"""Long lists, a page at a time."""

from collections.abc import Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")

_PAGE = 100


class Paged(Generic[Item]):
    """One page of a list. Pages count from 1, and a number out of range gives the nearest."""

    def __init__(self, everything: Sequence[Item], page: int) -> None:
        self.total, self.pages = len(everything), max(-(-len(everything) // _PAGE), 1)
        self.page = min(max(page, 1), self.pages)
        self.rows = everything[(self.page - 1) * _PAGE : self.page * _PAGE]
