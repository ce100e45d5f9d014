"""Outputs are open on loopback only, never wait for a subscriber, and merge across centers."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest
import zmq

from earmesh.client import subscribe
from earmesh_center.service.gate import Gate
from earmesh_center.service.outlet import Outlet
from earmesh_center.service.proxy import run_proxy
from earmesh_protocol.errors import InputError
from earmesh_protocol.keys import Credential
from earmesh_protocol.links import topic
from earmesh_protocol.messages import Location
from network.rigging import PATIENCE_S, until


@pytest.fixture
def gate(keyring):
    with Gate(keyring) as gate:
        yield gate


def local(address):
    return address.replace("0.0.0.0", "127.0.0.1")


def exchange(outlet, subscription, zone=None, time=1.0):
    location = Location(zone=zone, time=time, sources=())
    outlet.publish(topic("location", zone or ""), location.to_json())
    return subscription.poll(0.01)


def test_off_loopback_only_an_enrolled_listener_hears(gate, keyring):
    with Outlet(gate, "0.0.0.0:0", Counter()) as outlet:
        address = local(outlet.address)
        with subscribe(address, keyring.enrol("lamp", "listener")) as enrolled:
            assert until(lambda: exchange(outlet, enrolled)).time == 1.0
        for key, advice in (
            (None, "needs one from"),
            (keyring.key_path("node1"), "refuses this key"),
        ):
            with subscribe(address, key) as refused, pytest.raises(InputError, match=advice):
                until(lambda: exchange(outlet, refused))


def test_revoking_ends_a_subscription_and_the_others_go_on(gate, keyring):
    with ExitStack() as stack:
        outlet = stack.enter_context(Outlet(gate, "0.0.0.0:0", Counter()))
        keys = [keyring.enrol(name, "listener") for name in ("kept", "gone")]
        kept, gone = (stack.enter_context(subscribe(local(outlet.address), key)) for key in keys)
        until(lambda: exchange(outlet, kept))
        until(lambda: exchange(outlet, gone))
        outlet.check()
        keyring.revoke("gone", "listener")
        gate.refresh()
        outlet.check()
        until(lambda: (each := exchange(outlet, kept, time=2.0)) and each.time == 2.0)
        with pytest.raises(InputError, match="refuses this key"):
            until(lambda: (each := gone.poll(0.1)) and each.time == 2.0)


def test_a_stalled_subscriber_is_counted_and_delays_no_other(gate, dial):
    drops = Counter()
    with Outlet(gate, "127.0.0.1:0", drops) as outlet, subscribe(outlet.address) as reader:
        stalled = dial(outlet.address, kind=zmq.SUB, rcvhwm=1, rcvbuf=4096)
        stalled.subscribe(b"")
        until(lambda: exchange(outlet, reader) and stalled.poll(0))
        for time in range(2, 5000):
            outlet.publish(topic("location", ""), Location(time=time, sources=()).to_json())
            while (heard := reader.poll(PATIENCE_S).time) < 2:
                pass
            assert heard == time
        assert drops["stalled subscriber"] >= 1
        backlog = 0
        while stalled.poll(200):
            backlog += bool(stalled.recv_multipart())
        assert backlog < 4000


def test_a_zone_is_not_confused_with_one_whose_name_it_begins(gate):
    with Outlet(gate, "127.0.0.1:0", Counter()) as outlet:
        with subscribe(outlet.address, zone="hall") as hall:
            zones = ("hall/2", "hall2", "hall")
            heard = until(lambda: [z for zone in zones if (z := exchange(outlet, hall, zone))])
        assert {location.zone for location in heard} == {"hall"}


def test_waiting_in_vain_is_an_error(gate):
    with (
        Outlet(gate, "127.0.0.1:0", Counter()) as outlet,
        subscribe(outlet.address, timeout_s=0.05) as locations,
        pytest.raises(TimeoutError, match="nothing came"),
    ):
        next(locations)


def test_the_proxy_merges_guarded_and_open_centers(gate, keyring, caplog):
    caplog.set_level(logging.INFO)
    stop, listener = Event(), Credential.load(keyring.enrol("proxy", "listener"))
    with ExitStack() as stack:
        east = stack.enter_context(Outlet(gate, "0.0.0.0:0", Counter()))
        west = stack.enter_context(Outlet(gate, "127.0.0.1:0", Counter()))
        centers = [east.address, west.address]
        thread = stack.enter_context(ThreadPoolExecutor(1))
        proxy = thread.submit(run_proxy, centers, "127.0.0.1:0", keyring, listener, stop)
        stack.callback(stop.set)
        merged = stack.enter_context(subscribe(until(lambda: caplog.messages)[0].split()[-1]))
        until(lambda: (each := exchange(east, merged, "east")) and each.zone == "east")
        until(lambda: (each := exchange(west, merged, "west")) and each.zone == "west")
    assert proxy.result() is None
