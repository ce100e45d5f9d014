import numpy as np

from earmesh_bench import takes
from earmesh_bench.seats import errors_m
from earmesh_sim import signals
from earmesh_sim.acoustics import add_noise, impulse_responses, reverberate
from earmesh_sim.scene import box_site

SITE = box_site((6, 5, 3), 0.7)


def test_a_seat_is_recognised_in_noise_and_draws_nobody_else_to_it():
    rng = np.random.default_rng(3000)

    def turns(place_m, snr_db, count):
        responses = impulse_responses(SITE.room, np.array(place_m), SITE.mics_m)
        voices = (signals.voice(1, seed) for seed in rng.integers(3000, 9000, count))
        heard = (add_noise(reverberate(voice, responses), snr_db, rng) for voice in voices)
        return [takes.Take(SITE, audio / 50, np.array([place_m])) for audio in heard]

    clear = turns((2.6, 2.2, 1.4), 30, 5)
    faint, elsewhere = turns((2.62, 2.19, 1.4), 5, 12), turns((3.3, 2.6, 1.4), 5, 6)
    off, on = (errors_m(clear + faint + elsewhere, learn=learn)[5:] for learn in (False, True))
    assert (on[:12] > 0.35).sum() <= (off[:12] > 0.35).sum() - 3
    np.testing.assert_allclose(on[12:], off[12:], atol=0.01)
