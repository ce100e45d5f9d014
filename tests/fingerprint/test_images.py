import numpy as np
import pytest

from earmesh_center.images import ImageModel
from earmesh_protocol.site import Room
from earmesh_sim.acoustics import impulse_responses

ROOM = Room(size=(5, 4, 3), rt60=0.25)
MICS_M = np.array([[0.4, 0.5, 1.4], [4.2, 3.1, 2.2]])
POINTS_M = np.array([[2.3, 1.1, 1.4], [3.9, 0.3, 0.7]])


@pytest.mark.parametrize("n_freqs", [512, 3500])
def test_spectra_match_one_pyroomacoustics_call_a_point(n_freqs):
    spectra = ImageModel.of(ROOM, MICS_M, speed_m_s=343).spectra(POINTS_M, 8192, n_freqs)
    band = np.arange(50, n_freqs)
    for point_m, ours in zip(POINTS_M, spectra, strict=True):
        plain = np.fft.rfft(impulse_responses(ROOM, point_m, MICS_M).T, 8192)[:, band]
        plain *= np.exp(2j * np.pi * band * 40 / 8192)
        error_db = 20 * np.log10(np.linalg.norm(ours[:, band] - plain) / np.linalg.norm(plain))
        assert error_db < -24


def test_a_short_transform_samples_the_same_function():
    model = ImageModel.of(ROOM, MICS_M, speed_m_s=343)
    fine, coarse = model.spectra(POINTS_M, 4096), model.spectra(POINTS_M, 256)
    assert coarse == pytest.approx(fine[..., ::16], abs=0.02)


@pytest.mark.parametrize("room", [None, Room(size=(30, 30, 10), rt60=0.1)])
def test_without_reflecting_walls_level_falls_with_distance(room):
    spectra = ImageModel.of(room, MICS_M, speed_m_s=343).spectra(POINTS_M, 1024, 100)
    distance_m = np.linalg.norm(POINTS_M[:, None] - MICS_M, axis=-1)
    assert np.abs(spectra) * distance_m[..., None] == pytest.approx(1, abs=0.05)
