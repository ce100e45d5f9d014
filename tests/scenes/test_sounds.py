"""Scenes that trouble microphone arrays, each from sound to published locations."""

import numpy as np
import pytest

from earmesh_node.audiofile import read_mono
from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Box
from earmesh_sim import signals
from earmesh_sim.scene import box_site
from scenes.stage import (
    SEAT,
    SITE,
    SOFA,
    delayed,
    error_m,
    heard,
    lines,
    near,
    recorded,
    site_of,
    whole,
)


def ids(sources):
    return {source.id for source in sources}


def everything(locations):
    return [source for line in locations for source in line.sources]


def between(locations, from_s, to_s):
    return [line for line in locations if from_s <= line.time <= to_s]


def is_right_or_ambiguous(source, position_m):
    return source.ambiguous or error_m(source, position_m) < max(0.1, 3 * source.sigma)


@pytest.fixture(params=["synthetic", pytest.param("fan_computer.wav", marks=pytest.mark.data)])
def fan(request):
    if request.param == "synthetic":
        return signals.noise(42, 1000, slope_db=-6)  # as recorded fans fall
    noise = read_mono(request.getfixturevalue("data_dir") / "noise" / request.param)
    return np.resize(noise / noise.std(), 42 * RATE_HZ)


@pytest.mark.parametrize("seconds", [20, pytest.param(600, marks=pytest.mark.data)])
def test_sensor_noise_and_then_common_hum_give_no_source(seconds):
    audio = np.random.default_rng(1000).standard_normal(((seconds + 20) * RATE_HZ, 12), np.float32)
    audio[-20 * RATE_HZ :] += 10 * signals.hum(20)[:, None]
    assert everything(lines(audio / 1000)) == []


def talker_and_fan(fan):
    """The talker speaks in the last 3 s of every 6."""
    speech = signals.voice(42, 1001) * (np.arange(42 * RATE_HZ) / RATE_HZ % 6 >= 3)
    return recorded(heard(speech, SEAT) + 2 * np.sqrt(2) * speech.std() * heard(fan, SOFA), 25)


def test_a_talker_is_tracked_beside_a_louder_fan_that_is_learned_as_background(fan):
    locations = lines(talker_and_fan(fan))
    speaking = [line for line in between(locations, 12, 42) if 3.5 <= line.time % 6 <= 5.5]
    assert len(near(speaking, SEAT)) >= 0.7 * len(speaking)
    assert len(ids(near(locations, SEAT))) == 1
    assert near(between(locations, 36, 42), SOFA) == []


def test_a_fan_can_be_fenced_off(fan):
    area = SITE.area.model_copy(update={"exclude": (Box(x=(3, 3.8), y=(1.5, 2.3)),)})
    locations = lines(talker_and_fan(fan)[: 6 * RATE_HZ], SITE.model_copy(update={"area": area}))
    assert len(near(locations, SEAT)) >= 6
    assert everything(locations) == near(locations, SEAT)


def test_five_bursts_give_five_tracks_that_end(voice):
    places_m = [SEAT, SOFA, (1.2, 1.4, 1.4), (3.9, 3.6, 1.4), (2.6, 2.6, 1.4)]
    bursts = [heard(delayed(voice(2, i), 0, 4), place_m) for i, place_m in enumerate(places_m)]
    locations = lines(recorded(np.concatenate(bursts)))
    assert len(ids(everything(locations))) == 5
    for index, place_m in enumerate(places_m):
        own = near(between(locations, 4 * index - 0.6, 4 * index + 2.7), place_m, 0.1)
        assert len(own) >= 5
        assert own == [source for source in everything(locations) if source.id == own[0].id]


def test_two_talkers_who_alternate_after_long_pauses_keep_their_ids(voice):
    turns = [heard(delayed(voice(2, i), 0, 12), (SEAT, SOFA)[i % 2]) for i in range(4)]
    locations = lines(recorded(np.concatenate(turns)[: 39 * RATE_HZ]))
    tracks = [
        ids(near(between(locations, 12 * i - 1, 12 * i + 3), (SEAT, SOFA)[i % 2])) for i in range(4)
    ]
    assert tracks[0] == tracks[2] != tracks[1] == tracks[3]
    assert [len(track) for track in tracks] == [1] * 4


def test_two_talkers_6_db_apart_are_both_found_without_a_count(voice):
    places_m = [(1.8, 2.9, 1.4), (3.0, 2.0, 1.4)]
    audio = heard(voice(3, 4), places_m[0]) + heard(voice(3, 5), places_m[1]) / 2
    sources = whole(recorded(audio))
    assert len(sources) == 2
    assert max(min(error_m(s, place_m) for s in sources) for place_m in places_m) < 0.1


def test_a_click_across_a_block_boundary_is_one_event():
    site = box_site(rt60=0.6)
    click = delayed(signals.click(0.005, 1000), 1.024 - 0.0025 - 0.008, 3)
    (source,) = everything(lines(recorded(heard(click, SEAT, site)), site))
    assert error_m(source, SEAT) < 0.05


def test_each_of_several_claps_is_one_event():
    claps = sum(delayed(signals.clap(0.2, 1000 + i), 0.3 + 1.6 * i, 6) for i in range(4))
    sources = everything(lines(recorded(heard(claps, SOFA))))
    assert len(sources) == 4
    assert max(error_m(source, SOFA) for source in sources) < 0.05


def test_a_take_of_a_fifth_of_a_second_gives_its_clap():
    (source,) = everything(lines(recorded(heard(signals.clap(0.2, 1000), SEAT))))
    assert error_m(source, SEAT) < 0.05


@pytest.mark.parametrize("n_sources", [None, 1])
@pytest.mark.parametrize("place_m", [SEAT, SOFA])
def test_a_tone_is_in_the_right_place_or_marked_ambiguous(place_m, n_sources):
    audio = recorded(heard(signals.tone(3, 1000), place_m))
    sources = everything(lines(audio, n_sources=n_sources))
    assert sources or not n_sources  # the sketch passes over a steady tone
    assert all(is_right_or_ambiguous(source, place_m) for source in sources)


def test_sigma_grows_with_the_error_from_near_and_dry_to_far_and_live(voice):
    """Three nodes at one end of a hall, and a talker 0.5 to 7 m away from them."""
    hall = box_site((9, 5, 3))
    triangle_m = SITE.nodes[0].mics_m - SITE.nodes[0].mics_m.mean(axis=0)
    centres_m = [(0.6, 1.2, 1.4), (1.3, 2.5, 1.4), (0.6, 3.8, 1.4)]
    nodes = site_of(*(triangle_m + centre_m for centre_m in centres_m)).nodes
    results = []
    for rt60_s, range_m in [(0.2, 0.5), (0.5, 3), (0.9, 7)]:
        room = hall.room.model_copy(update={"rt60": rt60_s})
        site, place_m = (
            hall.model_copy(update={"nodes": nodes, "room": room}),
            (1.3 + range_m, 2.7, 1.4),
        )
        sources = everything(lines(recorded(heard(voice(5, 6), place_m, site)), site, n_sources=1))
        results.append([(error_m(source, place_m), source.sigma) for source in sources])
    errors_m, sigmas_m = np.median(results, axis=1).T
    assert errors_m[0] < errors_m[2]
    assert sigmas_m[0] < sigmas_m[1] < sigmas_m[2]
    errors_m, sigmas_m = np.reshape(results, (-1, 2)).T
    assert np.mean(errors_m < 2.45 * sigmas_m) >= 0.85


@pytest.mark.parametrize(
    "references", [{}, {"it": signals.voice(2, 1001)}], ids=["talker", "beacon"]
)
@pytest.mark.parametrize("layout", ["one node", "line"])
def test_a_layout_that_cannot_tell_gives_no_fix_or_an_ambiguous_one(layout, references):
    site = site_of(*([(x + step, 2.5, 1.4) for step in (-0.1, 0, 0.1)] for x in (0.6, 2.5, 4.4)))
    site = site if layout == "line" else SITE
    audio = recorded(heard(signals.voice(2, 1001), SEAT, site))
    if layout == "one node":
        audio[:, 3:] = 0
    sources = everything(lines(audio, site, references=references, model="timing"))
    assert [source for source in sources if not source.ambiguous] == []
