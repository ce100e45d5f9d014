"""`earmesh listen`."""

import logging
import math
import time
from pathlib import Path

import click

from earmesh.cli.keyring import key_option
from earmesh.cli.output import printer
from earmesh.cli.signals import stop_event
from earmesh.client import subscribe
from earmesh_protocol.links import LOCAL_PUBLISH

_PATIENCE_S = 3.0

logger = logging.getLogger(__name__)


@click.command()
@click.argument("address", default=LOCAL_PUBLISH)
@key_option
@click.option("--zone", help="Only this zone's locations.")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="Stop after this long.")
def command(address: str, key: Path | None, zone: str | None, seconds: float | None) -> None:
    """Print the locations of the center at ADDRESS, by default the one on this machine."""
    end_s = time.monotonic() + (seconds or math.inf)
    quiet_s = time.monotonic() + _PATIENCE_S
    with stop_event() as stop, subscribe(address, key, zone=zone) as locations, printer() as show:
        while not stop.is_set() and time.monotonic() < end_s:
            if location := locations.poll(0.1):
                show(location)
                quiet_s = time.monotonic() + _PATIENCE_S
            elif time.monotonic() > quiet_s:
                logger.info("waiting for locations from %s; `earmesh status` tells why", address)
                quiet_s = math.inf
