import os
from pathlib import Path

import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def private_folders(tmp_path_factory):
    """Keeps caches and learned state out of the user's home."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("CACHE", "STATE", "CONFIG", "DATA"):
            patch.setenv(f"XDG_{kind}_HOME", str(home / kind.lower()))
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real recordings that docs/development.md describes."""
    if "EARMESH_DATA" not in os.environ:
        pytest.skip("set EARMESH_DATA to a folder of real recordings")
    return Path(os.environ["EARMESH_DATA"])


@pytest.fixture(scope="session")
def speech(data_dir):
    """Clips at 16 kHz of the speakers that nothing was tuned on."""
    from earmesh_bench.cases import read_speech

    return read_speech(data_dir / "speech")
