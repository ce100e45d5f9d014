import numpy as np
import pytest
from scipy.signal import lfilter

import earmesh
from earmesh_bench import takes
from earmesh_bench.cases import Errors
from earmesh_bench.papers import setups
from earmesh_center.fingerprint import atoms, cache
from earmesh_center.fingerprint.grid import Grid
from earmesh_center.geometry import Geometry
from earmesh_center.options import Options
from earmesh_center.solvers import SOLVERS_OF_MODEL
from earmesh_protocol.codec.feature import frame_means
from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Area, Box, Room
from earmesh_sim import acoustics, signals
from fingerprint import rig
from fingerprint.rig import PLACE_M, REFERENCE, SITE, error_m, heard, sources


def with_area(**fields):
    return SITE.model_copy(update={"area": Area(**dict(SITE.area) | fields)})


def test_atoms_match_the_feature_of_a_plain_convolution():
    site = with_area(x=(2, 2.5), y=(1, 1.5))
    grid = Grid(Geometry.of(site), 0.25, split=2)
    built = atoms.build_atoms(site.room, grid, REFERENCE, lambda share: None)
    clean = acoustics.reverberate(
        np.pad(REFERENCE, (1024, 4096)), rig.responses((2.0625, 1.0625, 1.4))
    )
    noise_rms = 0.1 * clean.std()
    audio = clean + noise_rms * np.random.default_rng(0).standard_normal(clean.shape)
    first = round(grid.geometry.travel_time_s(grid.points_m[0])[0] * 16_000) + 40
    frames = [audio[first + row * atoms.HOP :][:1024, 0] for row in range(len(built.peak))]
    plain = -np.log(frame_means(np.array(frames)))

    floor = noise_rms * np.linalg.norm(np.hamming(1024)) / np.sqrt(np.pi) / 256
    noise = np.array([np.log(floor) - built.gain[0, 0], atoms.WHITE_CONTRAST])
    errors = atoms.contrast(built.peak[:, 0], built.mean[:, 0], noise) - plain[:, None]
    assert errors[:, 0].std() < 0.18
    assert abs(errors[:, 0].mean()) < 0.1
    assert errors[:, -1].std() > 1.3 * errors[:, 0].std()


@pytest.mark.parametrize("snr_db", [0, 10, 30])
@pytest.mark.parametrize(
    ("place_m", "start"), [(PLACE_M, 5321), ((0.81, 2.42, 1.4), 0), ((1.9, 3.3, 1.4), 20_777)]
)
def test_a_known_voice_is_located_between_cells_at_any_start_and_noise(place_m, start, snr_db):
    (source,) = sources(heard(place_m, snr_db=snr_db, start=start))
    assert error_m(source, place_m) < min(0.06, 3.5 * source.sigma)
    assert source.name == "voice"


@pytest.mark.parametrize("solver", SOLVERS_OF_MODEL["fingerprint"])
def test_every_solver_that_fits_finds_it(solver):
    assert error_m(sources(heard(), solver=solver)[0]) < 0.05


def test_clocks_tens_of_milliseconds_apart_do_no_harm():
    audio = heard()
    for node, late in enumerate([0, 610, -475, 1130]):
        audio[:, 3 * node : 3 * node + 3] = np.roll(audio[:, 3 * node : 3 * node + 3], late, axis=0)
    assert error_m(sources(audio, clocks=rig.UnlockedClocks())[0]) < 0.05


def test_a_take_may_begin_within_a_signal_that_repeats():
    audio = heard(signal=np.tile(REFERENCE, 2))[30_000:70_000]
    assert error_m(sources(audio)[0]) < 0.05


def test_a_reference_may_hold_digital_silence():
    gapped = np.concatenate(
        [np.zeros(9000), REFERENCE[:20_000], np.zeros(12_000), REFERENCE[20_000:]]
    )
    found = sources(
        heard(signal=gapped), with_area(x=(2, 3.5), y=(0.5, 2)), references={"a": gapped}
    )
    assert error_m(found[0]) < 0.05


def test_rumbling_noise_and_a_dead_microphone_do_no_harm():
    audio = heard(snr_db=40)
    rumble = lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal(audio.shape), axis=0)
    audio += 0.3 * audio.std() * rumble / rumble.std()
    audio[:, 4] = 0
    assert error_m(sources(audio)[0]) < 0.06


def test_the_default_window_follows_the_source_from_one_place_to_the_next():
    other_m = (0.81, 2.42, 1.4)
    first, second = heard(), heard(other_m, start=30_000)
    locations = rig.run(rig.pipeline_of(window_s=1.024), np.concatenate([first, second]))
    for place_m, (start_s, end_s) in (PLACE_M, (0, 3.6)), (other_m, (4.4, 9)):
        found = [s for line in locations if start_s < line.time < end_s for s in line.sources]
        assert len(found) >= 4
        assert np.median([error_m(source, place_m) for source in found]) < 0.06
    assert not any(line.sources for line in locations if 3.6 < line.time < 4.4)


@pytest.mark.parametrize(
    "signal", [signals.voice(2.5, seed=4), signals.noise(2.5), signals.hum(2.5), np.zeros(40_000)]
)
def test_another_sound_gives_no_fix(signal):
    assert not sources(heard(signal=signal))


@pytest.mark.parametrize("room", [None, Room(size=(4.7, 3.9, 2.4), rt60=0.25)])
def test_a_dictionary_of_another_room_owns_up_to_its_error(room):
    site = SITE.model_copy(update={"room": room})
    assert not sources(heard(), site)
    (source,) = sources(heard(), site, n_sources=1)
    assert error_m(source) < 2.5 * source.sigma


def test_height_is_found_in_a_search_of_space():
    place_m = (2.63, 1.29, 0.93)
    (source,) = sources(heard(place_m), with_area(x=(2, 3.1), y=(0.8, 1.8), z=(0.6, 1.3)))
    assert error_m(source, place_m) < 0.06


def test_a_fenced_off_source_is_not_reported():
    assert not sources(heard(), with_area(exclude=[Box(x=(2, 3.3), y=(0.6, 2))]))


@pytest.mark.parametrize(
    ("site", "references", "advice"),
    [
        (with_area(cell=0.05, z=(0, 2)), {"long": REFERENCE}, "long: .* raise area.cell"),
        (SITE, {"hiss": signals.tone(2, 4000)}, "hiss: .* below 915 Hz"),
        (SITE, {"blip": REFERENCE[:500]}, "blip: .* needs 0.5 s"),
        (SITE, {}, "--reference"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(site, references, advice):
    with pytest.raises(InputError, match=advice):
        rig.pipeline_of(site, references=references)


def test_atoms_are_built_once_and_again_if_their_file_is_damaged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda name: tmp_path)
    caplog.set_level("INFO")
    site, found = with_area(x=(2, 3), y=(1, 2)), []
    for damage, builds in (False, 1), (False, 1), (True, 2):
        if damage:
            (file,) = tmp_path.iterdir()
            file.write_bytes(file.read_bytes()[:5000])
        monkeypatch.setattr(cache, "_latest", {})
        found.append(sources(heard(), site, n_sources=1))
        assert caplog.text.count("once for this site") == builds
    assert found[0] == found[1] == found[2]


@pytest.mark.data
def test_real_speech_in_the_papers_room_beats_the_published_figures(speech):
    rng, site, errors_m = np.random.default_rng(1001), setups.paper_site(), []
    for trial in setups.trials_of(site, setups.clips(speech, rng), 10, 25, rng):
        options = Options(None, references={"clip": trial.reference}, model="fingerprint")
        errors_m.append(setups.error_m(setups.locate_m(site, trial, options), trial))
    errors = Errors.of(errors_m)
    assert errors.mean_m < 0.097 / 2
    assert errors.failures < 0.0492


@pytest.mark.data
def test_a_measured_room_that_no_box_describes_gives_no_confident_wrong_fix(data_dir, speech):
    clip = speech[0][16_000:48_000]
    for take in takes.dechorate(data_dir / "dechorate", [clip], np.random.default_rng(0), 1):
        area = take.site.area
        room = Room(size=(area.x[1], area.y[1], 2.355), rt60=0.3)
        site = take.site.model_copy(update={"room": room})
        options = Options(None, 1, {"clip": clip}, "fingerprint")
        (line,) = earmesh.locate(site, take.audio, 16_000, options)
        assert all(error_m(s, take.truth_m[0]) < max(0.35, 3 * s.sigma) for s in line.sources)
