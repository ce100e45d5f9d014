"""The node's counter stays true to its clock through jitter, stalls and losses."""

import numpy as np
import pytest

from earmesh_node.core import NodeCore
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.messages import Block, MalformedError, Ping, pack, unpack

START_S = 1234.5


def capture(seconds, *, rate_hz=48_000, drift_ppm=0, jitter_s=0.002, losses=(), stalls=()):
    """Blocks from 10 ms callbacks. Losses are (time, samples, flagged); stalls (time, length)."""
    rng = np.random.default_rng(0)
    core, blocks, losses = NodeCore("door", 1, rate_hz), [], list(losses)
    audio = rng.normal(0, 0.01, (rate_hz // 100, 1)).astype(np.float32)
    true_rate_hz, sample, time_s = rate_hz * (1 + drift_ppm * 1e-6), 0, 0.0
    while time_s < seconds:
        flagged = False
        if losses and time_s >= losses[0][0]:
            _, n_lost, flagged = losses.pop(0)
            sample += n_lost
        sample += len(audio)
        time_s = max(time_s + 1e-5, sample / true_rate_hz + rng.exponential(jitter_s))
        for start_s, length_s in stalls:
            if start_s <= time_s < start_s + length_s:
                time_s = start_s + length_s
        time_ns = round((START_S + time_s) * 1e9)
        core.capture(audio, time_ns, overflow=flagged)
        blocks += [unpack(Block, message) for message in core.messages(time_ns)]
    return blocks


def stamp_errors_s(blocks, drift_ppm=0):
    true_s = np.array([b.first_sample for b in blocks]) / RATE_HZ / (1 + drift_ppm * 1e-6)
    return np.array([b.node_time_ns for b in blocks]) / 1e9 - START_S - true_s


@pytest.mark.parametrize(("rate_hz", "drift_ppm"), [(48_000, 100), (44_100, -100), (16_000, 400)])
def test_stamps_follow_a_drifting_card_through_jitter(rate_hz, drift_ppm):
    blocks = capture(30, rate_hz=rate_hz, drift_ppm=drift_ppm)
    assert np.abs(stamp_errors_s(blocks[20:], drift_ppm)).max() < 100e-6
    assert (blocks[-1].boot, blocks[-1].gaps) == (0, 0)


@pytest.mark.parametrize("flagged", [True, False])
@pytest.mark.parametrize("rate_hz", [16_000, 48_000])
def test_lost_samples_are_counted_and_padded(rate_hz, flagged):
    blocks = capture(20, rate_hz=rate_hz, losses=[(6, 800, flagged), (13, 800, flagged)])
    assert blocks[-1].gaps == 2
    assert blocks[-1].lost_samples / RATE_HZ == pytest.approx(1600 / rate_hz, abs=0.5e-3)
    assert np.abs(stamp_errors_s(blocks[8:])).max() < 0.5e-3
    assert all(block.gaps for block in blocks if block.first_sample > 6 * RATE_HZ)


def test_an_overflow_too_small_to_measure_is_still_a_gap():
    assert capture(4, losses=[(2, 16, True)])[-1].gaps == 1


def test_a_stall_that_catches_up_is_no_loss():
    blocks = capture(12, stalls=[(3, 0.1), (5, 0.4), (5.41, 0.4), (8, 1.5)])
    assert (blocks[-1].boot, blocks[-1].gaps) == (0, 0)
    assert np.abs(stamp_errors_s(blocks[8:])).max() < 200e-6


def test_a_busy_host_is_no_loss():
    assert capture(60, jitter_s=0.012)[-1].gaps == 0


def test_a_long_outage_starts_a_new_boot():
    blocks = capture(70, losses=[(2, 65 * 48_000, False)])
    assert {block.boot for block in blocks} == {0, 1}
    assert len(blocks) < 20


def test_a_ping_is_answered_once_in_the_next_block():
    core = NodeCore("door", 1, RATE_HZ)
    core.receive(pack(Ping(center_time_ns=7)), 100)
    assert core.messages(150) == []
    core.capture(np.zeros((8192, 1)), 200)
    assert [unpack(Block, message).echo for message in core.messages(300)] == [(7, 100, 300), None]
    with pytest.raises(MalformedError):
        core.receive(b"junk", 400)
