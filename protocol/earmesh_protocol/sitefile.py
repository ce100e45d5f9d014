"""Reads site files, and describes them to editors."""

import json
from pathlib import Path

from pydantic import TypeAdapter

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
    return choose_zone(load_zones(path), zone, path)


def choose_zone(sites: list[Site], zone: str | None, path: str | Path) -> Site:
    """The named one of the sites in the file at ``path``, or its only one."""
    chosen = [site for site in sites if zone in (None, site.zone)]
    if len(chosen) != 1:
        names = ", ".join(repr(site.zone) for site in sites if site.zone) or "none"
        cause = "choose a zone with --zone" if zone is None else f"there is no zone {zone!r}"
        raise InputError(f"{path}: {cause}; it has {names}")
    return chosen[0]


def json_schema() -> str:
    """The JSON schema of a site file."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "earmesh site"}
    return json.dumps(dialect | TypeAdapter(Site | Building).json_schema(), indent=2) + "\n"
