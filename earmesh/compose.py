"""Writes Docker Compose files whose services run the earmesh image."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

IMAGE = "earmesh:local"
USER_ID = 10001
"""The user of the Dockerfile."""

Service = dict[str, Any]


def literal(text: str) -> str:
    """Text in which Compose substitutes no variable.

    >>> literal("$HOME")
    '$$HOME'
    """
    return text.replace("$", "$$")


def service(
    command: Sequence[str],
    *,
    memory: str,
    volumes: Iterable[str] = (),
    ports: Iterable[str] = (),
    **more: Any,
) -> Service:
    """A container that runs ``earmesh COMMAND`` with no privileges, in bounded memory and logs."""
    entries = {
        "image": IMAGE,
        "pull_policy": "never",  # the name is not ours on any registry
        "command": [literal(word) for word in command],
        "restart": "unless-stopped",
        "mem_limit": memory,
        "cpus": 1,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
        "logging": {"driver": "local"},
        "volumes": list(volumes),
        "ports": list(ports),
    }
    return {key: value for key, value in (entries | more).items() if value}


def healthcheck(*test: str) -> dict[str, Any]:
    """Healthy while a command succeeds."""
    return {"test": ["CMD", *test], "interval": "3s", "timeout": "3s", "start_period": "30s"}


def page_healthcheck(port: int) -> dict[str, Any]:
    """Healthy while the center's loop is alive."""
    probe = f"import urllib.request as r; r.urlopen('http://127.0.0.1:{port}/healthz')"
    return healthcheck("python", "-c", probe)


def write(
    path: Path, services: Mapping[str, Service], volumes: Mapping[str, Any] | Iterable[str] = ()
) -> None:
    """Write a new file. Volumes are given by name, or as names with their settings."""
    named = dict(volumes) if isinstance(volumes, Mapping) else {name: {} for name in volumes}
    yaml = YAML()
    yaml.width = 100
    with path.open("x", encoding="utf-8") as file:
        yaml.dump({"services": dict(services)} | ({"volumes": named} if named else {}), file)
