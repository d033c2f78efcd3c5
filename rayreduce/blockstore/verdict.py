"""What `fsck` found, in the words that both the command and the pages use."""

from rayreduce.blockstore.service import Damage, Health


def complaint(health: Health) -> str | None:
    """What is wrong and how to fix it, or None if the store is healthy."""
    if lost := sum(not each.good_replicas for each in health.damage):
        return (
            f"Blocks with no good replica: {lost:,}. Start the nodes that held them, or delete "
            "their files and write them again."
        )
    if not health.healthy:
        return "Some replicas were damaged. A cluster repairs them from good ones."
    return None


def state_of(damage: Damage) -> str:
    good, bad = damage.good_replicas, damage.bad_replicas
    return f"{bad} damaged, {good} good replicas" if good else "no good replica"
