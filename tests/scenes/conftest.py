import numpy as np
import pytest

from earmesh_bench.cases import excerpt
from earmesh_protocol.constants import RATE_HZ
from earmesh_sim import signals


@pytest.fixture(params=["synthetic", pytest.param("real", marks=pytest.mark.data)])
def voice(request):
    """``voice(seconds, number)``: generated speech, or under the data mark real speech."""
    if request.param == "synthetic":
        return lambda seconds, number: signals.voice(seconds, 1000 + number, speaker=1000 + number)
    clips = request.getfixturevalue("speech")
    return lambda seconds, number: excerpt(
        clips[number], round(seconds * RATE_HZ), np.random.default_rng(number)
    )
