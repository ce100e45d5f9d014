import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.fft import dct

from earmesh_center.stream import Stream, Tape
from earmesh_node.frontend import Frontend
from earmesh_protocol.codec import Encoder, decode, mdct, sketch
from earmesh_protocol.constants import BLOCK_S, BLOCK_SAMPLES
from earmesh_protocol.messages import Block, Echo, MalformedError, pack, unpack
from earmesh_sim import signals

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def noise(n_blocks, n_mics=3, seed=0):
    shape = (n_blocks * BLOCK_SAMPLES, n_mics)
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.01


def streamed(blocks):
    stream = Stream(blocks[0].n_mics, 0)
    for block in blocks:
        stream.add(block.first_sample, decode(unpack(Block, pack(block))))
    return stream


def test_the_fast_transform_is_the_lapped_dct_of_its_definition():
    n, k, hop = np.arange(2 * mdct.HOP)[:, None], np.arange(mdct.HOP), mdct.HOP
    basis = np.exp(-1j * np.pi * (n + 0.5 + hop / 2) * (k + 0.5) / hop)
    basis *= np.sqrt(2 / hop) * np.sin(np.pi * (n + 0.5) / (2 * hop))
    frame = noise(1, 1)[: 2 * hop].T
    np.testing.assert_allclose(mdct.analyse(frame)[0], frame @ basis, atol=1e-7)


def test_the_feature_is_equations_7_to_10():
    audio = noise(2) + 0.02 * signals.voice(2 * BLOCK_S, 1)[:, None]
    block = Encoder("a", 3).push(audio)[1]
    frames = (audio[BLOCK_SAMPLES:] - audio[BLOCK_SAMPLES:].mean(axis=0)).T.reshape(3, 4, 1024)
    magnitudes = np.abs(dct(frames * np.hamming(1024)))
    means = (magnitudes / magnitudes.max(axis=2, keepdims=True)).mean(axis=2)
    sent = np.frombuffer(block.feature, "<i2").reshape(4, 3) / 16_000
    np.testing.assert_allclose(sent.T, dct(means, norm="ortho"), atol=3e-4)
    np.testing.assert_allclose(decode(block).frame_means, means, atol=3e-4)


def test_full_coefficients_give_the_sound_back():
    audio = np.diff(noise(4), axis=0, prepend=0)
    heard = streamed(Encoder("a", 3, payload="full").push(audio)).audio.read(1000, 12_000)
    np.testing.assert_allclose(heard.T, audio[1000:13_000], atol=2e-5)


def test_the_feature_alone_carries_no_waveform():
    (block,) = Encoder("a", 3, payload="feature").push(noise(1))
    assert (block.sketch, block.coefficients, decode(block).sketch) == (b"", b"", None)


@seeded
@given(st.lists(st.integers(0, 3 * BLOCK_SAMPLES), max_size=6))
def test_blocks_do_not_depend_on_how_the_sound_is_cut(cuts):
    audio, encoder = noise(3), Encoder("a", 3)
    blocks = [block for part in np.split(audio, sorted(cuts)) for block in encoder.push(part)]
    assert blocks == Encoder("a", 3).push(audio)


def test_a_block_does_not_depend_on_later_sound():
    quiet, loud = noise(3), noise(3)
    loud[2 * BLOCK_SAMPLES :] *= 50
    assert Encoder("a", 3).push(quiet)[:2] == Encoder("a", 3).push(loud)[:2]


def test_three_microphones_stay_under_16_kbit_s_after_a_year():
    block = Encoder("living-room1", 3).push(noise(2))[1]
    year_ns = 365 * 86_400 * 10**9
    late = {"sequence": 10**8, "boot": 2**32 - 1, "node_time_ns": year_ns, "gaps": 99}
    plain = block.model_copy(update=late | {"lost_samples": 10**6})
    echoing = plain.model_copy(update={"echo": Echo(year_ns, year_ns, year_ns)})
    headers = 14 + 20 + 32 + 9 + 33  # Ethernet, IP, TCP, ZMTP, CURVE
    sent = 3 * len(pack(plain)) + len(pack(echoing)) + 4 * headers
    assert 8 * sent / (4 * BLOCK_S) < 16_000


def test_the_sketch_keeps_a_delay_between_nodes_whose_frames_do_not_line_up():
    voice = signals.voice(2, 3)[:, None] * 0.02
    waves = []
    for delay in (0, 157):
        audio = np.roll(voice, delay, axis=0)[: 7 * BLOCK_SAMPLES] + noise(7, 1, delay) / 10
        waves.append(streamed(Encoder("a", 1).push(audio)).sketch.read(0, 7 * BLOCK_SAMPLES)[0])
    assert np.correlate(waves[1], waves[0][400:-400]).argmax() - 400 == 157


@pytest.mark.parametrize("fault", [0.0, 30.0], ids=["dead", "roaring"])
def test_one_bad_microphone_does_not_choose_the_tiles(fault):
    def tiles(audio):
        blocks = Encoder("a", 3).push(audio)[1:]
        return np.array([np.abs(sketch.decode(block.sketch, 3)[0][0]) > 1 for block in blocks])

    audio = 0.02 * signals.voice(8 * BLOCK_S, 4)[:, None] + noise(8) / 10
    good = tiles(audio)
    audio[:, 2] = fault * noise(8, 1, 9)[:, 0]
    assert (good & tiles(audio)).sum() > 0.7 * good.sum()


@pytest.mark.parametrize("rate_hz", [16_000, 44_100])
def test_a_dc_offset_makes_no_click_at_the_ends_of_a_take(rate_hz):
    frontend = Frontend("a", 3, rate_hz)
    audio = np.random.default_rng(0).standard_normal((round(0.9 * rate_hz), 3)) / 1000 + 0.3
    blocks = frontend.push(audio) + frontend.flush()
    assert max(decode(block).onsets for block in blocks) < 4


def test_digital_silence_sends_no_sketch_and_sound_after_it_does():
    blocks = Encoder("a", 3).push(np.vstack([np.zeros((BLOCK_SAMPLES, 3)), noise(1)]))
    assert [len(block.sketch) for block in blocks] == [0, 284]
    assert decode(blocks[1]).level_db == pytest.approx(-40, abs=0.5)


@pytest.mark.parametrize("part", ["feature", "sketch", "clipping", "coefficients"])
def test_a_part_of_the_wrong_length_is_refused(part):
    (block,) = Encoder("a", 3).push(noise(1))
    with pytest.raises(MalformedError):
        decode(block.model_copy(update={part: getattr(block, part) + b"\0"}))


@seeded
@given(st.lists(st.integers(0, 40), min_size=1, max_size=8), st.integers(-30, 340))
def test_a_tape_reads_as_its_recent_past_with_zeros_elsewhere(skips, first):
    tape, plain, end = Tape(1, 25), np.zeros(500), 0
    for skip in skips:
        values = np.arange(1.0, 8) + end
        tape.add(end + skip - 2, values[None])
        plain[50 + end + skip - 2 :][:7] += values
        end += skip + 5
    plain[: 50 + end - 25] = 0
    np.testing.assert_array_equal(tape.read(first, 60)[0], plain[50 + first :][:60])
