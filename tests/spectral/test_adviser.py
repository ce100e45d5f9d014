import numpy as np
import pytest

from earmesh_center.adviser import RANGE_NOISE_M, RANGE_NOISE_PER_M, advise, expected_error_m
from earmesh_center.geometry import Geometry, distances_m
from earmesh_protocol.site import Area, Box, Node, Site
from earmesh_sim.scene import box_site


def single_mics(*places_m, exclude=()):
    nodes = tuple(Node(name=f"n{i}", mics=((x, y, 1.4),)) for i, (x, y) in enumerate(places_m))
    return Site(area=Area(x=(0, 4), y=(0, 4), z=1.4, cell=0.5, exclude=exclude), nodes=nodes)


def test_the_expected_error_is_that_of_simulated_fits():
    geometry = Geometry.of(single_mics((0, 0), (4, 0.5), (3, 4), (0, 3), (1, 1)))
    point_m = np.array([2.9, 1.3, 1.4])
    ranges_m = distances_m(point_m, geometry.mics_m)
    noise_m = RANGE_NOISE_M + RANGE_NOISE_PER_M * ranges_m
    slopes = np.column_stack([(point_m - geometry.mics_m)[:, :2] / ranges_m[:, None], np.ones(5)])
    draws = np.random.default_rng(0).standard_normal((5, 4000))
    errors_m = np.linalg.lstsq(slopes / noise_m[:, None], draws)[0][:2]
    rms_m = np.sqrt(np.mean(np.sum(errors_m**2, axis=0)))
    assert expected_error_m(geometry, point_m, locked=True) == pytest.approx(rms_m, rel=0.05)


def test_corner_arrays_give_centimetres_once_locked():
    advice = advise(box_site())
    assert np.median(advice.error_m) < 0.01 < 0.2 < np.median(advice.unlocked_error_m)
    assert advice.mean_coherence < advice.coherence < 0.9


def test_microphones_on_a_line_cannot_tell_its_sides_apart():
    advice = advise(single_mics((0.5, 2), (1.5, 2), (2.5, 2), (3.5, 2)))
    assert advice.coherence > 0.999
    assert advice.alike_m[:, 1].mean() == pytest.approx(2)


def test_excluded_places_have_no_error():
    site = single_mics((0, 0), (4, 0), (0, 4), (4, 4), exclude=(Box(x=(0, 1), y=(0, 4)),))
    error_m = advise(site).error_m
    assert np.isnan(error_m[:10]).all()
    assert np.isfinite(error_m[10:]).all()
