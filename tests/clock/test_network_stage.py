import numpy as np
import pytest

from earmesh_center.clock.network import NetworkClock
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES
from earmesh_protocol.messages import Block, Echo

START_S, HOST_S, DRIFT = 1000.0, 77.0, 80e-6


def true_s(number):
    return START_S + number * BLOCK_S * (1 + DRIFT)


def feed(clock, numbers, *, late_s=0.0, **changes):
    """Blocks over a link of 1 ms with 2 ms of jitter; the error of the line at the last."""
    rng = np.random.default_rng(numbers[0])
    for number in numbers:
        first_s = true_s(number) + late_s
        sent_s = first_s + BLOCK_S + 0.002
        down_s, up_s = 0.001 + rng.exponential(0.002, 2)
        times_s = sent_s - 0.1 - down_s, sent_s - 0.1 + HOST_S, sent_s + HOST_S
        block = Block(
            node="a",
            boot=0,
            sequence=number,
            first_sample=number * BLOCK_SAMPLES,
            levels=b"\0",
            feature=b"",
            node_time_ns=round((first_s + HOST_S) * 1e9),
            echo=Echo(*(round(time_s * 1e9) for time_s in times_s)),
        )
        clock.add(block.model_copy(update=changes), round((sent_s + up_s) * 1e9))
    return clock.map().time_of(numbers[-1] * BLOCK_SAMPLES) - first_s


def test_stamps_give_the_offset_and_the_drift():
    clock = NetworkClock()
    assert abs(feed(clock, range(480))) < 0.0005
    assert clock.drift == pytest.approx(DRIFT, abs=10e-6)
    assert not clock.map().locked


@pytest.mark.parametrize(
    "changes",
    [
        {"echo": None},
        {"node_time_ns": None},
        {"node_time_ns": 1 << 62},
        {"echo": Echo(-(1 << 62), 1 << 62, 0)},
        {"echo": Echo(0, 0, 0)},
    ],
)
def test_without_usable_stamps_the_arrivals_stand_in(changes):
    assert 0 < feed(NetworkClock(), range(40), **changes) < 0.01


def test_two_wild_stamps_do_not_move_the_line():
    clock = NetworkClock()
    feed(clock, range(100))
    feed(clock, [100, 101], node_time_ns=round((true_s(98) + HOST_S) * 1e9))
    assert abs(feed(clock, [102])) < 0.001
    assert clock.steps == 0


@pytest.mark.parametrize("gaps", [0, 1])
def test_lost_samples_are_followed_whether_flagged_or_not(gaps):
    clock = NetworkClock()
    feed(clock, range(100))
    assert abs(feed(clock, range(100, 108), late_s=0.05, gaps=gaps)) < 0.002
    assert clock.steps == 1


def test_a_partition_is_no_jump():
    clock = NetworkClock()
    feed(clock, range(40))
    assert abs(feed(clock, range(160, 170))) < 0.002
    assert clock.steps == 0
