"""Key files are private, never replaced by accident, and safe under any name."""

import json

import pytest

from earmesh_protocol.errors import InputError
from earmesh_protocol.keys import Credential, Keyring, Member
from earmesh_protocol.links import is_loopback, split_address
from network.rigging import NAMES


def test_only_the_owner_can_read_keys(keyring):
    paths = [keyring.folder, *keyring.folder.rglob("*")]
    assert len(paths) == 4 + 2 * len(NAMES)
    assert not any(path.stat().st_mode & 0o077 for path in paths)


def test_a_key_that_others_can_read_is_refused(keyring):
    keyring.key_path("node1").chmod(0o644)
    with pytest.raises(InputError, match=r"node1\.key.*chmod 600"):
        Credential.load(keyring.key_path("node1"))


def test_a_node_is_not_given_the_centers_secret(keyring):
    assert keyring.center().secret not in keyring.key_path("node1").read_text()


def test_an_enrolled_key_is_not_replaced(keyring):
    before = keyring.key_path("node1").read_text()
    assert keyring.provide(NAMES) == []
    with pytest.raises(InputError, match="revoke it first"):
        keyring.enrol("node1")
    assert keyring.key_path("node1").read_text() == before


def test_a_revoked_node_gets_a_key_only_when_asked(keyring):
    old = Credential.load(keyring.key_path("node1"))
    keyring.revoke("node1")
    assert keyring.provide(NAMES) == []
    new = Credential.load(keyring.enrol("node1"))
    members = keyring.members()
    assert (members[old.public].revoked, members[new.public].revoked) == (True, False)


@pytest.mark.parametrize("name", ["../up", "..", "a/b", "a.pub", "<b>é %41", "center", "厅" * 64])
def test_any_name_stays_in_the_folder(tmp_path, name):
    keyring = Keyring(tmp_path / "keys")
    path = keyring.enrol(name)
    assert path.resolve().parent == tmp_path.resolve() / "keys" / "nodes"
    assert keyring.members() == {Credential.load(path).public: Member("node", name, False)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"version": 2}, "newer earmesh"), ({"secret": "short"}, "not a key file")],
)
def test_a_bad_key_file_is_named(keyring, change, cause):
    path = keyring.key_path("node1")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=rf"node1\.key.*{cause}"):
        Credential.load(path)


@pytest.mark.parametrize("address", ["", "7460", "udp://hub:1", "hub:port", "hub:70000", "hub/x"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(InputError, match="not an address"):
        split_address(address, 7460)


def test_only_loopback_counts_as_private():
    addresses = ["localhost", "127.0.0.2:1", "[::1]", "*:1", "0.0.0.0", "eth0", "127.example"]
    private = [is_loopback(split_address(address, 1)[0]) for address in addresses]
    assert private == [True] * 3 + [False] * 4
