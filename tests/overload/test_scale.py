"""The pure step, alone and in a closed loop."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyguard import Overload
from pyguard._overload.scale import Scale, step

USUAL = Overload(None)
shares = st.floats(0, 1)
readings = st.lists(st.tuples(shares, shares), max_size=80)
thresholds = st.none() | st.floats(0.01, 1)
settings = st.builds(
    Overload, st.none(), thresholds, thresholds, st.floats(0.1, 0.5), st.floats(0.001, 1)
)


def after(samples, overload=USUAL, scale=Scale()):  # noqa: B008
    for cpu, memory in samples:
        scale = step(scale, cpu, memory, overload)
    return scale


@pytest.mark.parametrize("decay", [0.1, 0.2, 0.5])
@pytest.mark.parametrize("seconds", [1, 2, 3, 60])
def test_each_second_above_a_threshold_takes_decay_off(decay, seconds):
    overload = Overload(None, decay=decay)
    expected = pytest.approx(max(0.1, (1 - decay) ** seconds))
    by_cpu, by_memory = (after([each] * seconds, overload) for each in [(0.81, 0), (0, 1)])
    assert (by_cpu.capacity, by_cpu.refill) == (expected, expected)
    assert (by_memory.capacity, by_memory.refill) == (1, expected)


@pytest.mark.parametrize(("memory", "refill"), [(0.7, 1), (0.72, 0.94), (0.85, 0.55), (1, 0.1)])
def test_memory_scales_in_proportion_to_the_excess(memory, refill):
    assert after([(0, memory)] * 100).refill == pytest.approx(refill)


def test_thresholds_can_be_turned_off():
    assert after([(1, 1)] * 5, Overload(None, cpu=None, memory=None)).refill == 1


@given(settings, readings)
def test_scale_stays_in_bounds_and_moves_gradually(overload, samples):
    scale = Scale()
    for cpu, memory in samples:
        before, scale = scale, step(scale, cpu, memory, overload)
        assert overload.floor - 1e-9 <= scale.refill <= scale.capacity <= 1
        assert (1 - overload.decay) - 1e-9 <= scale.refill / before.refill <= 2


@given(settings, readings, st.floats(0, 0.6))
def test_whole_within_thirty_seconds_of_relief(overload, samples, calm):
    loaded = after([*samples, *[(1, 1)] * 70], overload)
    relief = calm * (overload.cpu or 1), calm * (overload.memory or 1)
    assert after([relief] * 27, overload, loaded).refill == 1  # readings lag by the rest


def test_whole_within_thirty_seconds_on_a_host_that_stays_busy():
    assert after([(1, 1)] * 20 + [(0.68, 0.68)] * 27).refill == 1


def closed_loop(base, demand, overload=USUAL, lag=0.0, noise=0.0):
    """CPU is other work, and what the scale lets in. A share `lag` of it is a second old."""
    rng, scales = random.Random(1), [Scale(), Scale()]
    for _ in range(400):
        admitted = (1 - lag) * scales[-1].refill + lag * scales[-2].refill
        cpu = base + demand * admitted + rng.uniform(-noise, noise)
        scales.append(step(scales[-1], min(cpu, 1), 0, overload))
    return [scale.refill for scale in scales]


@given(st.floats(0, 0.4), st.floats(0.9, 3.5), st.floats(0.1, 0.5))
def test_steady_overload_settles_near_the_threshold_and_never_swings(base, demand, decay):
    settled = closed_loop(base, demand, Overload(None, decay=decay))[25:]
    assert all(later >= earlier for earlier, later in pairwise(settled))
    assert 0.73 <= base + demand * settled[-1] <= 0.8


@pytest.mark.parametrize("demand", [1, 1.5, 2, 3, 5])
@pytest.mark.parametrize(("lag", "noise"), [(0.4, 0), (0, 0.01), (0.4, 0.01)])
def test_late_or_noisy_readings_do_not_make_it_swing(demand, lag, noise):
    settled = closed_loop(0.1, demand, lag=lag, noise=noise)[40:]
    assert all(later >= earlier for earlier, later in pairwise(settled))


def test_load_that_is_not_the_rules_doing_does_not_hold_them_down():
    assert after([(1, 0)] * 3 + [(0.78, 0)] * 240).refill == 1
