import numpy as np
import pytest

from earmesh_center import state
from earmesh_center.fingerprint import model
from earmesh_protocol.site import Area, Room
from earmesh_sim import signals
from fingerprint import rig
from fingerprint.rig import PLACE_M, ROOMLESS, SITE, error_m, heard, sources

DESK = ROOMLESS.model_copy(update={"area": Area(x=(2, 3), y=(0.8, 1.8), z=1.4)})


def learned_from(audio, learned=None, site=DESK, payload="sketch", **options):
    pipeline = rig.pipeline_of(site, **{"model": "auto"} | options)
    pipeline.models.restore(learned or {})
    rig.run(pipeline, audio, payload)
    return state.loads(state.dumps(pipeline.models.state()))


def fingerprints(learned):
    return {name: array for name, array in learned.items() if "/timing/" not in name}


def test_auto_on_one_clock_is_timing_and_builds_no_dictionary(monkeypatch):
    monkeypatch.setattr(model, "cached_atoms", lambda *_: pytest.fail("a dictionary was loaded"))
    found = sources(heard(), payload="sketch", model="auto")
    assert found == sources(heard(), payload="sketch", model="timing")
    assert error_m(found[0]) < 0.02


def test_auto_turns_to_the_fingerprint_when_nodes_send_the_feature_alone():
    assert error_m(sources(heard(), model="auto")[0]) < 0.05


def test_auto_holds_its_accuracy_when_the_clocks_are_lost():
    audio = heard()
    audio[:, :3] = np.roll(audio[:, :3], 300, axis=0)
    found = sources(audio, payload="sketch", model="auto", clocks=rig.UnlockedClocks())
    assert error_m(found[0]) < 0.05


def test_auto_takes_a_reference_that_the_fingerprint_cannot():
    hiss = np.diff(signals.noise(1.0))
    found = sources(heard(signal=hiss), payload="sketch", model="auto", references={"hiss": hiss})
    assert error_m(found[0]) < 0.02


def test_timing_fixes_teach_a_site_without_a_room():
    rng, learned = np.random.default_rng(0), {}
    places_m = [(x, y, 1.4) for x in np.arange(2.1, 3, 0.16) for y in np.arange(0.9, 1.8, 0.16)]
    for place_m in rng.permutation(places_m):
        learned = learned_from(heard(place_m, start=int(rng.integers(4000))), learned)

    def mean_error_m(learned):
        errors_m = []
        for place_m in PLACE_M, (2.2, 1.6, 1.4), (2.4, 1.0, 1.4):
            pipeline = rig.pipeline_of(DESK, n_sources=1, learn=False)
            pipeline.models.restore(learned)
            errors_m.append(error_m(rig.run(pipeline, heard(place_m))[0].sources[0], place_m))
        return np.mean(errors_m)

    assert mean_error_m(learned) < 0.097 < mean_error_m({})


def test_a_live_window_teaches_too():
    assert fingerprints(learned_from(heard(), window_s=1.024))


@pytest.mark.parametrize(
    "options",
    [{"learn": False}, {"clocks": rig.UnlockedClocks()}, {"payload": "feature", "site": SITE}],
)
def test_nothing_is_learned_without_a_confirmed_fix_or_against_the_users_will(options):
    assert not fingerprints(learned_from(heard(), **options))


def test_another_voice_teaches_nothing():
    assert not fingerprints(learned_from(heard(signal=signals.voice(2.5, seed=4))))


def test_a_known_point_teaches_all_but_a_dead_microphone():
    audio, pipeline = heard(), rig.pipeline_of(DESK)
    audio[:, 4] = 0
    rig.run(pipeline, audio)
    assert pipeline.models.teach(np.array([0.3, 0.3, 1.4])) == []
    assert pipeline.models.teach(np.array(PLACE_M)) == ["voice"]
    (local,) = (a for name, a in pipeline.models.state().items() if name.endswith("/local"))
    assert np.flatnonzero(~local.any(axis=(0, 1, 3))).tolist() == [4]


def test_lessons_discredit_the_pattern_of_a_wrong_room_only():
    shares = []
    for room in SITE.room, Room(size=(4.7, 3.9, 2.4), rt60=0.25):
        learned = {}
        for place_m in PLACE_M, (2.2, 1.6, 1.4), (2.4, 1.0, 1.4):
            learned = learned_from(heard(place_m), learned, DESK.model_copy(update={"room": room}))
        shares += [a[0] / a[1] for name, a in learned.items() if name.endswith("/agreement")]
    assert shares[0] > 0.75 > 0.45 > shares[1]


def test_many_lessons_leave_a_right_dictionary_right():
    pipeline = rig.pipeline_of()
    rig.run(pipeline, heard())
    for _ in range(100):
        pipeline.models.teach(np.array(PLACE_M))
    for place_m in (2.75, 1.2, 1.4), (0.81, 2.42, 1.4):
        pupil = rig.pipeline_of(learn=False)
        pupil.models.restore(pipeline.models.state())
        assert error_m(rig.run(pupil, heard(place_m))[0].sources[0], place_m) < 0.05


@pytest.mark.parametrize(
    "other", [{"site": ROOMLESS}, {"references": {"voice": signals.voice(2.5, seed=4)}}]
)
def test_what_was_learned_elsewhere_is_kept_but_not_used(other):
    learned = fingerprints(learned_from(heard()))
    plain, restored = (rig.pipeline_of(**{"site": DESK, "n_sources": 1} | other) for _ in range(2))
    restored.models.restore(learned)
    assert rig.run(restored, heard()) == rig.run(plain, heard())
    np.testing.assert_equal(fingerprints(restored.models.state()), learned)
    assert learned
