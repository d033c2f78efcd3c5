"""Whether the catalog merged from the available stores is certain to be the latest.

A stale catalog would show deleted files and treat live blocks as orphans, so it is never served.
"""

from collections.abc import Collection
from typing import NamedTuple

from rayreduce.blockstore.catalog import Catalog, Clock, covers
from rayreduce.blockstore.disk import Survey
from rayreduce.blockstore.log import Replay

_LAST_RESORT = (
    "If that is gone for good, `rayreduce fs fsck --accept-loss` goes on with what is left."
)


class CatalogReport(NamedTuple):
    """What one store's disk shows about the state of the catalog."""

    store: str
    folder: str
    mark: Clock
    has_whole_log: bool
    has_blocks: bool

    @classmethod
    def of(cls, survey: Survey, read: Replay) -> "CatalogReport":
        whole = 0 < read.size == len(survey.log)
        return cls(survey.store, survey.folder, survey.mark, whole, bool(survey.blocks))

    def is_ahead_of(self, catalog: Catalog) -> bool:
        return not covers(catalog.clock, self.mark) or (self.has_blocks and not catalog.clock)

    def describe_problem(self) -> str:
        return (
            f"The store in {self.folder} has seen a later catalog than any that can be read. "
            "The log is damaged, or is on nodes that are down: restore it or start them. "
            + _LAST_RESORT
        )


def unsafe_reason(catalog: Catalog, reports: Collection[CatalogReport]) -> str | None:
    """Why `catalog` may be stale and how to fix that, or None if it can be trusted."""
    for report in reports:
        if report.is_ahead_of(catalog):
            return report.describe_problem()
    # An edit is acknowledged once every keeper has it. Half will do, so that one of two can be
    # lost; should the other return with edits of its own, they are merged.
    present = {w.store for w in reports if w.has_whole_log or w.mark} & set(catalog.keepers)
    if 2 * len(present) < len(catalog.keepers):
        return (
            f"Only {len(present)} of the {len(catalog.keepers)} copies of the block store's "
            "catalog can be read. Start the rest of its cluster, and name it with --address or "
            f"RAY_ADDRESS. {_LAST_RESORT}"
        )
    return None
