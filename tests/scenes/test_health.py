import numpy as np
import pytest

from earmesh_center.clock.base import ClockMap, SharedClock
from earmesh_center.options import Options
from earmesh_center.pipeline import Pipeline
from earmesh_protocol.codec import Encoder
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES, RATE_HZ
from earmesh_sim import signals
from scenes.stage import SEAT, SITE, delayed, error_m, heard, recorded, run, site_of

CORNERS = [(0.4, 0.4), (4.6, 0.4), (4.6, 4.6), (0.4, 4.6)]
SINGLES = site_of(*([(x, y, 1.4)] for x, y in [*CORNERS, (2.5, 0.4), (2.5, 4.6)]))
WIDE = site_of(*([(x, y, 1.4), (x + np.sign(2.5 - x) * 1.4, y, 1.4)] for x, y in CORNERS))
PAIRS = site_of(*([(x, y, 1.4), (x + 0.1, y, 1.4)] for x, y in CORNERS))
LAYOUTS = {"triangles": SITE, "pairs": PAIRS, "singles": SINGLES, "wide": WIDE}


def speech(position_m=SEAT, site=SITE, seconds=4.096, snr_db=20):
    return recorded(heard(signals.voice(seconds, 1001), position_m, site), snr_db)


def spoil(audio, mic, kind, during=slice(None)):
    channel = audio[during, mic]
    channel[:] = {
        "silent": 0,
        "weak": channel * 10 ** (-50 / 20),
        "clipped": (channel * 300).clip(-1, 1),
        "noisy": channel + np.random.default_rng(1000).normal(0, 0.2, len(channel)),
    }[kind]


def faults(pipeline):
    states = [mic.state for node in pipeline.status().nodes for mic in node.mics]
    return {index: state for index, state in enumerate(states) if state != "ok"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["silent", "weak", "clipped", "noisy"])
def test_a_microphone_that_fails_mid_run_is_named_once_and_fixes_go_on(kind, layout, caplog):
    site = LAYOUTS[layout]
    audio = speech(site=site)
    spoil(audio, 3, kind, slice(RATE_HZ, None))
    locations, pipeline = run(audio, site, n_sources=1)
    assert faults(pipeline) == {3: kind}
    node = pipeline.geometry.node_of_mic[3]
    channel = 3 - pipeline.geometry.mics_of_node[node].start
    named = f"node node{node + 1}: microphone {channel} is {kind} and is left out"
    if (kind, layout) == ("silent", "singles"):
        named = "node node4 sends only zeros; check the mixer of its sound card"
    assert caplog.messages.count(named) == 1
    assert np.median([error_m(line.sources[0], SEAT) for line in locations[8:]]) < 0.03


@pytest.mark.parametrize("kind", ["silent", "weak", "clipped", "noisy"])
def test_a_mended_microphone_is_let_back_in(kind, caplog):
    audio = speech(seconds=14.336)
    spoil(audio, 4, kind, slice(RATE_HZ, 3 * RATE_HZ))
    assert faults(run(audio)[1]) == {}
    assert caplog.messages == [
        f"node node2: microphone 1 is {kind} and is left out",
        "node node2: microphone 1 is back",
    ]


@pytest.mark.parametrize("dead, roaring", [(0, 7), (3, 4)])
@pytest.mark.parametrize("blocks", [1, 8])
def test_one_dead_and_one_roaring_microphone_leave_centimetres(dead, roaring, blocks):
    audio = recorded(heard(signals.noise(blocks * BLOCK_S, 1000), SEAT))
    spoil(audio, dead, "silent")
    spoil(audio, roaring, "noisy")
    (location,), pipeline = run(audio, window_s=None)
    assert faults(pipeline) == {dead: "silent", roaring: "noisy"}
    assert error_m(location.sources[0], SEAT) < 0.02


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", ["beside", "gains", "quiet", "clap", "steady", "noise-free"])
def test_good_microphones_are_kept(case, layout, caplog):
    site = LAYOUTS[layout]
    audio = speech(site=site)
    if case == "beside":
        audio = speech((0.5, 0.55, 1.4), site, snr_db=40)
    elif case == "gains":
        audio[:, : len(site.nodes[0].mics_m)] *= 10
    elif case == "quiet":
        audio = np.round(audio * 2**15 / 300) / 2**15  # two or three bits
    elif case == "clap":
        audio = (audio + heard(delayed(signals.clap(0.2, 1000), 2, 4.096), SEAT, site)).clip(-1, 1)
    elif case == "steady":
        audio = recorded(heard(signals.noise(4.096, 1000), (0.5, 0.55, 1.4), site), 40)
    else:
        audio = 0.02 * heard(delayed(signals.voice(2, 1001), 0.6, 2.56), SEAT, site)
    run(audio, site, window_s=None)
    assert caplog.messages == []


def test_one_microphone_with_more_gain_is_kept():
    audio = recorded(heard(signals.noise(1.024, 1000), SEAT))
    audio[:, 4] *= 8
    assert faults(run(audio, window_s=None)[1]) == {}


def test_a_muted_node_is_left_out_and_points_to_the_mixer(caplog):
    audio = speech()
    audio[:, 3:6] = 0
    locations, pipeline = run(audio, n_sources=1)
    assert [node.state for node in pipeline.status().nodes] == ["ok", "muted", "ok", "ok"]
    assert caplog.messages == ["node node2 sends only zeros; check the mixer of its sound card"]
    assert locations[-1].nodes == ("node1", "node3", "node4")
    assert error_m(locations[-1].sources[0], SEAT) < 0.03


class Live:
    """Hands noise blocks to a pipeline as they fall due."""

    def __init__(self, clocks=None):
        self.pipeline = Pipeline(SITE, Options(), clocks or SharedClock())
        self.encoders = [Encoder(node.name, 3) for node in SITE.nodes]
        self.rng, self.now_ns = np.random.default_rng(1000), 0

    def step(self, count, cut=(), **header):
        for _ in range(count):
            self.now_ns += round(BLOCK_S * 1e9)
            for node, encoder in enumerate(self.encoders):
                (block,) = encoder.push(self.rng.normal(0, 0.01, (BLOCK_SAMPLES, 3)))
                if node not in cut:
                    self.pipeline.push(block.model_copy(update=header), self.now_ns)
            self.pipeline.tick(self.now_ns, self.now_ns)
        return self.pipeline.status().nodes


@pytest.mark.parametrize("cut", [(1,), (0, 1, 2, 3)])
def test_a_silent_link_is_stale_and_its_lost_blocks_are_counted(cut, caplog):
    live = Live()
    assert {node.state for node in live.pipeline.status().nodes} == {"waiting"}
    live.step(4)
    assert live.step(12, cut)[1].state == "stale"
    node = live.step(8)[1]
    assert (node.state, node.blocks, node.lost_blocks) == ("ok", 12, 12)
    news = [message for message in caplog.messages if "node2" in message]
    assert news == ["node node2 has stopped sending", "node node2 is back"]


def test_gaps_add_up_over_restarts():
    live = Live()
    live.step(2, gaps=2, lost_samples=1600)
    node = live.step(2, boot=1, gaps=1, lost_samples=800)[0]
    assert (node.restarts, node.gaps, node.lost_samples, node.lost_blocks) == (1, 3, 2400, 0)


def test_a_node_that_its_clock_does_not_trust_has_moved(caplog):
    class Moved(SharedClock):
        def map_of(self, node):
            return ClockMap(trusted=node != 2)

    assert [node.state for node in Live(Moved()).step(3)] == ["ok", "ok", "moved", "ok"]
    assert "node node3 no longer fits its pose" in caplog.text
