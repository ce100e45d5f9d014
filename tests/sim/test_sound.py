import tracemalloc

import numpy as np
import pyroomacoustics as pra
import pytest
from scipy.signal import hilbert, welch

from earmesh_protocol.constants import RATE_HZ
from earmesh_protocol.site import Room
from earmesh_sim import acoustics, signals
from earmesh_sim.faults import Fault
from earmesh_sim.render import LEVEL_DB, chunks, render
from earmesh_sim.scene import Scene, box_site
from earmesh_sim.sources import Source


def level_db(audio):
    return 20 * np.log10(np.std(audio) + 1e-30)


def octaves_db(signal):
    hz, power = welch(signal / signal.std(), RATE_HZ, nperseg=512)
    return [10 * np.log10(power[(hz >= f) & (hz < 2 * f)].sum()) for f in 250 * 2 ** np.arange(5)]


@pytest.mark.parametrize("make", [signals.voice, signals.clap, signals.click, signals.noise])
def test_a_seed_gives_one_sound_of_unit_level(make):
    assert np.array_equal(make(1, 5), make(1, 5))
    assert not np.allclose(make(1, 5), make(1, 6))
    assert np.mean(make(1, 5) ** 2) == pytest.approx(1)


def test_a_voice_has_syllables_and_pauses():
    envelope = signals.voice(20, 1).reshape(-1, 160).std(axis=1)
    hz, power = welch(envelope, 100, nperseg=200)
    assert 2 < np.average(hz, weights=power) < 8
    assert 0.1 < np.mean(envelope < 0.03) < 0.4


@pytest.mark.data
def test_voices_have_the_spectrum_of_real_speech(speech):
    real_db = np.mean([octaves_db(clip) for clip in speech], axis=0)
    ours_db = np.mean([octaves_db(signals.voice(8, 1000 + seed)) for seed in range(15)], axis=0)
    assert ours_db == pytest.approx(real_db, abs=4)


@pytest.mark.parametrize("rt60_s", [0.6, 0.9])
@pytest.mark.parametrize("max_order", [16, 50])
def test_a_drawn_tail_decays_like_the_full_image_model(rt60_s, max_order):
    room, source_m, mic_m = Room(size=(5, 5, 3), rt60=rt60_s), [2, 3.1, 1.4], box_site().mics_m[:1]
    full, cut = (
        acoustics.impulse_responses(room, source_m, mic_m, max_order=order)[:, 0]
        for order in (200, max_order)
    )
    t30_s = [pra.experimental.measure_rt60(response, RATE_HZ, 30) for response in (full, cut)]
    assert t30_s[1] == pytest.approx(t30_s[0], rel=0.08)
    assert t30_s[1] == pytest.approx(rt60_s, rel=0.15)
    assert np.sum(cut**2) == pytest.approx(np.sum(full**2), rel=0.05)


def test_chunks_join_into_one_convolution():
    site, dry = box_site(), signals.voice(2, 1)
    scene = Scene(sources=[Source(position=(2, 3, 1.4), signal=dry)], duration=2, snr=200)
    responses = acoustics.impulse_responses(site.room, [2, 3, 1.4], site.mics_m, max_order=16)
    ours, plain = render(scene), acoustics.reverberate(dry, responses)
    assert level_db(ours / ours.std() - plain / plain.std()) < -60


def test_a_source_that_barely_moves_sounds_like_a_still_one():
    here_m = (2.47, 3.47, 1.47)  # a point of the grid of late echoes
    creeping = Source(path=[here_m, np.add(here_m, 1e-6)], speed=0.001, loop=True)
    still, moving = (
        render(Scene(sources=[source], duration=2, snr=200))
        for source in (Source(position=here_m), creeping)
    )
    assert level_db(moving - still) - level_db(still) < -25


def test_a_walker_arrives_with_the_right_delay_at_every_moment():
    site = box_site(rt60=0)
    walker = Source(sound="tone", path=[(1, 1, 1.4), (4, 2, 1.4)], speed=1.5)
    audio = render(Scene(site=site, sources=[walker], duration=2, snr=200))
    sent_s = np.linspace(0.2, 1.7, 500)
    distance_m = np.linalg.norm(walker.position_at(sent_s + 0.0025) - site.mics_m[0], axis=1)
    heard = (sent_s + distance_m / 343) * RATE_HZ + acoustics.LATE_SAMPLES
    phase = np.interp(heard, np.arange(len(audio)), np.unwrap(np.angle(hilbert(audio[:, 0]))))
    error_m = (phase / (2 * np.pi * 1000) - sent_s) * 343
    assert np.ptp(error_m) < 0.002


@pytest.mark.parametrize("site", [box_site(), box_site((8, 6, 3), 0.7), box_site(rt60=0)])
def test_the_noise_lies_the_stated_snr_below_a_talker(site):
    scene = Scene(site=site, sources=[Source(position=(1.5, 3, 1.4))], duration=8, snr=15)
    speech_db = level_db(render(scene.replace(snr=200)))
    assert speech_db == pytest.approx(LEVEL_DB, abs=4)
    assert level_db(render(scene.replace(sources=[]))) == pytest.approx(LEVEL_DB - 15, abs=0.1)


def test_a_source_is_heard_only_while_the_truth_has_it():
    source = Source(sound="noise", position=(2, 2, 1), start=0.5, stop=1, every=2, end=4)
    site = box_site().model_copy(update={"room": None})
    scene = Scene(site=site, sources=[source], duration=6, snr=200)
    loud = render(scene).reshape(24, -1).std(axis=1) > 0.01
    assert np.flatnonzero(loud).tolist() == [2, 3, 10, 11]
    assert [bool(scene.truth((n + 0.5) / 4)) for n in range(24)] == loud.tolist()


def test_a_path_is_walked_with_its_pauses():
    source = Source(path=[(1, 1, 1), (3, 1, 1)], speed=2, pause=1, loop=True, start=10)
    x_m = source.position_at(np.array([0, 11, 11.5, 12.5, 13.5, 14.5]))[:, 0]
    assert x_m == pytest.approx([1, 1, 2, 3, 2, 1])


def test_faults_spoil_only_their_microphone_and_their_time():
    scene = Scene(sources=[Source(sound="noise", position=(2, 2, 1.4))], duration=1.5)
    kinds = [("dead", "node1", 0), ("weak", "node1", 1), ("clipped", "node2", 0)]
    kinds += [("roaring", "node2", 2), ("rotated", "node3", None)]
    faults = [
        Fault(kind=kind, node=node, mic=mic, start=0.1, stop=0.2) for kind, node, mic in kinds
    ]
    good, bad = render(scene), render(scene.replace(faults=faults))
    assert np.array_equal(good[:1600], bad[:1600])
    assert np.array_equal(good[3200:4096], bad[3200:4096])
    good, bad = good[1600:3200], bad[1600:3200]
    assert not bad[:, 0].any()
    assert level_db(bad[:, 1]) - level_db(good[:, 1]) == pytest.approx(-50, abs=0.01)
    assert np.mean(np.abs(bad[:, 3]) == 1) > 0.5
    assert level_db(bad[:, 5]) == pytest.approx(-12, abs=0.5)
    assert np.array_equal(bad[:, [7, 8, 6, 2, 4, 9]], good[:, [6, 7, 8, 2, 4, 9]])


def test_a_moved_node_hears_from_its_new_place():
    click = Source(sound="click", position=(2.5, 2.5, 1.4))
    scene = Scene(site=box_site(rt60=0), sources=[click], duration=0.1, snr=200)
    moved = scene.replace(faults=[Fault(kind="moved", node="node1", amount=1)])
    before, after = ((render(s)[:, 0] ** 2).cumsum() for s in (scene, moved))
    earlier = np.argmax(before > before[-1] / 2) - np.argmax(after > after[-1] / 2)
    assert earlier / RATE_HZ * 343 == pytest.approx(1, abs=0.05)


def test_memory_does_not_grow_with_the_length():
    scene = Scene(sources=[Source(sound="hum", position=(2, 2, 1))], duration=60)
    tracemalloc.start()
    held_bytes = [tracemalloc.get_traced_memory()[0] for _ in chunks(scene)]
    tracemalloc.stop()
    assert held_bytes[-2] - held_bytes[20] < 1e6  # of 42 MB of sound


@pytest.mark.parametrize("where", [{"position": (0, 5, 3)}, {"path": [(0, 0, 0), (0, 0, 3)]}])
def test_sources_and_microphones_may_touch_walls_and_each_other(where):
    nodes = [{"name": "a", "mics": [(0, 5, 3), (0, 0, 0.1), (2, 2, 3)]}]
    site = dict(box_site()) | {"nodes": nodes}
    audio = render(Scene(site=site, sources=[Source(**where)], duration=0.5))
    assert np.isfinite(audio).all()
    assert level_db(audio[:, 2]) > LEVEL_DB - 20
