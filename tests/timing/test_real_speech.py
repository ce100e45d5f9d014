"""The headline figures, on fewer takes than `earmesh bench accuracy` uses."""

import numpy as np
import pytest

from earmesh_bench import takes
from earmesh_bench.accuracy import error_m, hits, peer_error_m, places_of, sources_in
from earmesh_bench.cases import Errors

pytestmark = pytest.mark.data


def test_measured_rooms_are_located_better_than_by_srp_phat_on_raw_audio(data_dir, speech):
    cases = list(takes.dechorate(data_dir / "dechorate", speech, np.random.default_rng(4000), 2))
    ours, theirs = (Errors.of(list(map(error, cases))) for error in (error_m, peer_error_m))
    assert ours.median_m <= 0.10
    assert ours.failures <= 0.10
    assert ours.mean_m < theirs.mean_m


def test_unknown_speech_is_located_to_a_centimetre(speech):
    rng = np.random.default_rng(4001)
    cases = (takes.talkers(takes.random_site(rng), speech, rng, snr_db=15) for _ in range(40))
    errors = Errors.of(list(map(error_m, cases)))
    assert errors.median_m <= 0.015
    assert errors.failures <= 0.05


def test_up_to_four_talkers_are_counted(speech):
    rng = np.random.default_rng(4002)
    right = reported = 0
    for count in [1, 2, 3, 4] * 5:
        site = takes.random_site(rng)
        truth_m = takes.random_places(site, rng, count)
        take = takes.talkers(site, speech, rng, duration_s=3, places_m=truth_m)
        found_m = places_of(sources_in(take))
        right, reported = right + hits(found_m, truth_m), reported + len(found_m)
    assert right >= 0.86 * 50
    assert right >= 0.95 * reported
