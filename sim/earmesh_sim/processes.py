"""Emulated nodes as child processes that never outlive their parent."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from threading import Event, Thread

from earmesh_protocol.codec import Payload
from earmesh_protocol.keys import Credential, Keyring
from earmesh_sim.live import Stage, run_emulated
from earmesh_sim.scene import Scene


@contextmanager
def node_processes(
    scene: Scene, keyring: Keyring, payload: Payload
) -> Iterator[Callable[[str, float], None]]:
    """Start a process for each node; give a function that tells them the center and the epoch.

    Enter this before the center opens its sockets and threads, which a fork must not copy.
    """
    orders = []
    with ExitStack() as stack:
        for node, entry in enumerate(scene.site.nodes):
            receiver, sender = multiprocessing.Pipe(duplex=False)
            credential = Credential.load(keyring.key_path(entry.name))
            arguments = (scene, node, credential, payload, receiver)
            process = multiprocessing.Process(target=_be_node, args=arguments, name=entry.name)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)  # a node has nothing to save
            orders.append(stack.enter_context(sender))
            receiver.close()

        def begin(address: str, epoch_s: float) -> None:
            for order in orders:
                order.send((address, epoch_s))

        yield begin


def _be_node(
    scene: Scene, node: int, credential: Credential, payload: Payload, orders: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Thread(target=_follow_parent, daemon=True).start()
    with suppress(EOFError):
        address, epoch_s = orders.recv()
        run_emulated(Stage(scene, epoch_s), node, address, credential, payload, Event())


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(0)
