"""The scenes. Each takes the bench, runs its contenders, and yields figures and plots."""

from . import chain, fairness, healthy, incidents, overload

SCENES = {
    scene.__name__.replace("_", "-"): scene
    for scene in (
        *(overload.servers, overload.uploads, overload.tls, overload.redis),
        *(overload.outside, overload.cold),
        *(healthy.healthy, healthy.burst),
        *(fairness.flood, fairness.several, fairness.slow, fairness.invented),
        *(fairness.visits, fairness.priority, fairness.uploader),
        *(incidents.curve, incidents.spike, incidents.slowdown),
        *(incidents.lanes, incidents.hang, incidents.cpu),
        *(chain.chain_rate, chain.chain_slots, chain.chain_priority),
        *(chain.chain_slowdown, chain.chain_hosts),
    )
}


def named(word: str) -> list[str]:
    """The scene of that name, or those of a group: "chain" has all that begin with "chain-"."""
    return [name for name in SCENES if word in (name, name.partition("-")[0])]
