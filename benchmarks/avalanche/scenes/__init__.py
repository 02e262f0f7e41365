"""The scenes. Each takes the bench, runs its contenders, and yields figures and plots."""

from . import fairness, healthy, incidents, overload

SCENES = {
    scene.__name__: scene
    for scene in (
        *(overload.servers, overload.uploads, overload.tls, overload.redis),
        *(overload.outside, overload.cold),
        *(healthy.healthy, healthy.burst),
        *(fairness.flood, fairness.several, fairness.slow, fairness.invented),
        *(fairness.visits, fairness.priority, fairness.uploader),
        *(incidents.curve, incidents.spike, incidents.slowdown),
        *(incidents.lanes, incidents.hang, incidents.cpu),
    )
}
