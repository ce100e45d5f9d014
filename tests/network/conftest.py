import pytest
import zmq

from earmesh_protocol.keys import Keyring
from earmesh_protocol.links import connect
from network.rigging import NAMES, PATIENCE_S, write_room


@pytest.fixture(scope="session")
def room(tmp_path_factory):
    folder = tmp_path_factory.mktemp("room")
    write_room(folder)
    return folder


@pytest.fixture
def keyring(tmp_path):
    keyring = Keyring(tmp_path / "keys")
    keyring.provide(NAMES)
    return keyring


@pytest.fixture
def dial():
    """Connects a bare socket, which sends whatever it is given."""
    context, sockets = zmq.Context(), []

    def dial(address, credential=None, kind=zmq.DEALER, **options):
        socket = context.socket(kind)
        sockets.append(socket)
        for name, value in ({"sndtimeo": PATIENCE_S * 1000} | options).items():
            setattr(socket, name, value)
        connect(socket, address, 0, credential)
        return socket

    yield dial
    context.destroy(linger=0)
