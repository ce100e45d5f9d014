"""One long run of emulated nodes, in which the second node suffers one thing after another."""

from typing import NamedTuple

import numpy as np
import pytest

from earmesh_bench import tours
from earmesh_sim.faults import Fault
from earmesh_sim.scene import Scene, box_site
from earmesh_sim.virtual import VirtualNetwork

SITE = box_site(rt60=0.25)
SLIP_S, SLIP_SAMPLES = 112, 24  # too few for the node to notice
FAULTS = [
    Fault(kind="off", node="node2", start=30, stop=32),
    Fault(kind="lost_samples", node="node2", start=38, amount=800),
    Fault(kind="cut", node="node2", start=44, stop=50),
    Fault(kind="rotated", node="node2", start=54, stop=66),
    Fault(kind="moved", node="node2", start=76, stop=94),
    Fault(kind="lost_samples", node="node2", start=SLIP_S, amount=SLIP_SAMPLES),
]
SCENE = Scene(
    site=SITE, sources=tuple(tours.tour(SITE, [], np.random.default_rng(1), 66)), faults=FAULTS
)


class Moment(NamedTuple):
    time_s: float
    location: object
    locked: list[bool]
    trusted: list[bool]
    epoch: int
    spread_s: float  # the largest error between locked nodes


@pytest.fixture(scope="module")
def run():
    network, moments = VirtualNetwork(SCENE), []
    for location in network.run(132):
        now_s, lines = network.now_s, [network.clocks.map_of(node) for node in range(4)]
        counts = [(now_s - node.start_s) * node.rate_hz for node in network.nodes]
        counts[1] -= SLIP_SAMPLES * (now_s > SLIP_S)
        if now_s > 38:  # the node pads what it lost, but only as well as its stamps tell
            counts[1] += network.status().nodes[1].lost_samples - 800
        locked = [line.locked for line in lines]
        times_s = np.array([line.time_of(n) for line, n in zip(lines, counts, strict=True)])[locked]
        trusted, spread_s = [line.trusted for line in lines], np.ptp(times_s) if any(locked) else 0
        moments.append(Moment(now_s, location, locked, trusted, lines[1].epoch, spread_s))
    return lambda from_s, to_s: [moment for moment in moments if from_s < moment.time_s < to_s]


def is_sound(moment):
    return all(moment.locked) and all(moment.trusted) and moment.spread_s < 0.0003


def test_the_nodes_lock_and_never_wrongly(run):
    assert not any(run(0, 2)[-1].locked)
    assert is_sound(run(0, 30)[-1])
    assert max(moment.spread_s for moment in run(0, 30)) < 0.0003


def test_locked_nodes_locate_to_two_centimetres(run):
    locations = [moment.location for moment in run(0, 44) if moment.location.locked]
    assert np.median(tours.errors_m(SCENE, locations)) < 0.02


def test_a_restarted_node_relocks_from_the_others(run):
    assert not all(moment.locked[1] for moment in run(32, 34))
    assert is_sound(run(32, 36)[-1])
    assert run(32, 36)[-1].epoch > run(0, 30)[-1].epoch


def test_alignment_recovers_from_800_lost_samples(run):
    assert not all(moment.locked[1] for moment in run(38, 40))
    assert is_sound(run(38, 43)[-1])


def test_the_lock_outlasts_a_partition(run):
    assert is_sound(run(50, 53)[-1])


def test_rotated_channels_are_not_trusted_until_they_are_right_again(run):
    assert all(all(moment.trusted) for moment in run(0, 54))
    assert run(54, 66)[-1].trusted == [True, False, True, True]
    assert is_sound(run(66, 76)[-1])


def test_a_moved_node_is_left_out_until_it_is_put_back(run):
    assert run(76, 94)[-1].trusted == [True, False, True, True]
    assert "node2" not in run(76, 94)[-1].location.nodes
    assert is_sound(run(94, SLIP_S)[-1])


def test_a_slip_that_no_stamp_shows_is_noticed_and_mended(run):
    assert not all(moment.locked[1] for moment in run(SLIP_S, SLIP_S + 10))
    assert is_sound(run(SLIP_S, 132)[-1])


def test_four_of_five_nodes_lock_and_lock_again_after_a_power_cut():
    site = box_site(rt60=0.2, n_nodes=5)
    sources = tuple(tours.tour(site, [], np.random.default_rng(2), 40))
    absent = [Fault(kind="off", node="node1")]
    network = VirtualNetwork(Scene(site=site, sources=sources, faults=absent))
    assert any(location.locked for location in network.run(35))
    assert network.clocks.map_of(0) is None

    now_s = network.now_s
    cuts = [Fault(kind="off", node=n.name, start=now_s + 1, stop=now_s + 2) for n in site.nodes[1:]]
    network.scene = network.scene.replace(faults=absent + cuts)
    assert not list(network.run(4))[-1].locked
    assert any(location.locked for location in network.run(35))
