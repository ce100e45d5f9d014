"""Tells where sounds are in a room.

Names are imported on first use, so that a node starts without the center's libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from earmesh.client import subscribe as subscribe
    from earmesh.takes import locate as locate
    from earmesh.takes import locate_file as locate_file
    from earmesh_center.options import Options as Options
    from earmesh_protocol.errors import InputError as InputError
    from earmesh_protocol.messages import Location as Location
    from earmesh_protocol.messages import Source as Source
    from earmesh_protocol.site import Site as Site
    from earmesh_protocol.sitefile import load_site as load_site

_MODULES = {
    "InputError": "earmesh_protocol.errors",
    "Location": "earmesh_protocol.messages",
    "Options": "earmesh_center.options",
    "Site": "earmesh_protocol.site",
    "Source": "earmesh_protocol.messages",
    "load_site": "earmesh_protocol.sitefile",
    "locate": "earmesh.takes",
    "locate_file": "earmesh.takes",
    "subscribe": "earmesh.client",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'earmesh' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(_MODULES)
