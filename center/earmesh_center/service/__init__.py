"""The center's edge: sockets, keys, the clock and files around the pipelines."""

from earmesh_center.service.center import Addresses, Center

__all__ = ["Addresses", "Center"]
