"""Reads site files."""

from pathlib import Path

from earmesh_protocol.errors import InputError
from earmesh_protocol.site import Building, Site
from earmesh_protocol.yamlfile import Document


def load_zones(path: str | Path) -> list[Site]:
    """One site for each zone of a file. A file without zones gives one, whose `zone` is None."""
    document = Document(path)
    if "zones" in document.data:
        return document.validate(Building).split()
    return [document.validate(Site)]


def load_site(path: str | Path, zone: str | None = None) -> Site:
    """The site of a file, or the named one of its zones."""
    sites = load_zones(path)
    chosen = [site for site in sites if zone in (None, site.zone)]
    if len(chosen) != 1:
        names = ", ".join(repr(site.zone) for site in sites if site.zone) or "none"
        cause = "choose a zone with --zone" if zone is None else f"there is no zone {zone!r}"
        raise InputError(f"{path}: {cause}; it has {names}")
    return chosen[0]
