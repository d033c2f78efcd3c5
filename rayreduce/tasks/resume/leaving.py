"""The end of a run that did not commit: keep what a resume could use, and delete the rest."""

from collections import Counter

from rayreduce.commit.areas import Area, Tick, area_of
from rayreduce.commit.record import TEMPORARY, areas_among
from rayreduce.errors import shown
from rayreduce.fs.uris import join
from rayreduce.tasks.resume.kept import Work, read_state, read_work


def keep_work(area: Area, tick: Tick) -> str:
    """Keep the finished work and return a message about it. Empty means the area can be deleted."""
    if (state := read_state(area)) is None:
        return ""
    if successor := _resumed_by(area):
        return f"Job {successor} has resumed this one."
    work = read_work(area, state)
    if not (work.stages or work.receipts):
        for name in state.resumed:
            area_of(area.output, name).discard()
        return ""
    area.keep_only(work.all_files(state))
    area.hide(work.published(state), tick)
    return (
        f"A resume would save {_amount(work)}: run the job again with resume=True (--resume). "
        f"That work is kept in {shown(join(area.output, TEMPORARY))} until the next run there."
    )


def _resumed_by(area: Area) -> str | None:
    listing = area.store.listing(join(area.output, TEMPORARY), False)
    for name in areas_among(name for name, _ in listing if name != area.name):
        if (state := read_state(area_of(area.output, name))) and area.name in state.resumed:
            return name
    return None


def _amount(work: Work) -> str:
    amounts = []
    if stages := len(work.stages):
        amounts.append(f"{stages:,} finished {'stages' if stages > 1 else 'stage'}")
    alike = Counter((each.parts, each.plan, each.part.inputs) for each in work.receipts)
    for (parts, *_), done in alike.most_common(1):
        amounts.append(f"{done:,} of {'the next one' if stages else 'the job'}'s {parts:,} parts")
    return " and ".join(amounts)
