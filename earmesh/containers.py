"""A scene as a Docker Compose project, and faults for its containers. See `docs/compose.md`."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import docker

from earmesh import compose
from earmesh_protocol.errors import InputError
from earmesh_protocol.links import NODES_PORT, PAGE_PORT

if TYPE_CHECKING:
    from earmesh_sim.scene import Scene

NODE_LABEL = "earmesh.node"
_PROJECT_LABEL = "com.docker.compose.project"
_SERVICE_LABEL = "com.docker.compose.service"
_SHARED = ("--keys", "/data/keys", "--epoch", "/run/scene/epoch")
VOLUMES = {
    "data": {},
    # It is emptied when its last container stops, so the scene starts again with the network.
    "epoch": {
        "driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": f"size=64k,uid={compose.USER_ID}"}
    },
}
# Healthy while it holds a connection: /proc gives ports in hexadecimal, and 01 is "established".
_CONNECTED = ("grep", "-q", f":{NODES_PORT:04X} 01", "/proc/net/tcp")


def services(names: list[str], *, scene_file: bool, port: int) -> dict[str, compose.Service]:
    """The center and the named nodes, playing ``./scene/scene.yaml`` or else the demo's scene."""
    scene = ["/scene/scene.yaml"] * scene_file
    mounts = ["epoch:/run/scene"] + ["./scene:/scene:ro"] * scene_file
    listen = ["--nodes", f"tcp://0.0.0.0:{NODES_PORT}", "--page", f"0.0.0.0:{PAGE_PORT}"]
    entries = {
        "center": compose.service(
            ["sim", "center", *scene, *_SHARED, *listen],
            memory=f"{max(512, 32 * len(names))}m",
            volumes=["data:/data", *mounts],
            ports=[f"127.0.0.1:{port}:{PAGE_PORT}"],
            healthcheck=compose.page_healthcheck(PAGE_PORT),
        )
    }
    for number, name in enumerate(names, 1):
        is_fit = re.fullmatch(r"[a-z][a-z0-9]*", name) and name != "center"
        entries[name if is_fit else f"node-{number}"] = compose.service(
            ["sim", "nodes", *scene, *_SHARED, "--center", "tcp://center", f"--node={name}"],
            memory="256m",
            volumes=["data:/data:ro", *mounts],
            healthcheck=compose.healthcheck(*_CONNECTED),
            depends_on={"center": {"condition": "service_healthy"}},
            labels={NODE_LABEL: compose.literal(name)},
        )
    return entries


def write_project(scene: "Scene", folder: Path, port: int = PAGE_PORT) -> None:
    """Fill a new folder with ``compose.yaml``, and ``scene/`` with the scene and its sounds."""
    from earmesh_sim.files import new_folder, write_yaml
    from earmesh_sim.live import Stage

    Stage(scene, 0)  # refuses what cannot be played live
    new_folder(folder)
    (folder / "scene").mkdir()
    files = dict.fromkeys(source.file for source in scene.sources if source.file)
    copies = {file: f"sound{number}{file.suffix}" for number, file in enumerate(files, 1)}
    for file, name in copies.items():
        shutil.copyfile(file, folder / "scene" / name)
    sources = [s.replace(file=copies[s.file]) if s.file else s for s in scene.sources]
    write_yaml(scene.replace(sources=sources), folder / "scene" / "scene.yaml")
    names = [node.name for node in scene.site.nodes]
    compose.write(folder / "compose.yaml", services(names, scene_file=True, port=port), VOLUMES)


class NodeContainer:
    """Each action may be repeated, and they may be combined."""

    def __init__(self, client: Any, container: Any) -> None:
        self._container = container
        self._network = client.networks.get(f"{container.labels[_PROJECT_LABEL]}_default")

    def pause(self) -> None:
        if self._state() == "running":
            self._container.pause()

    def kill(self) -> None:
        if self._state() in ("running", "paused"):
            self._container.kill()
            self._container.wait()

    def cut(self) -> None:
        if self._is_connected():
            self._network.disconnect(self._container)

    def restore(self) -> None:
        if self._state() == "paused":
            self._container.unpause()
        if not self._is_connected():
            self._network.connect(self._container, aliases=[self._container.labels[_SERVICE_LABEL]])
        self._container.start()

    def _state(self) -> str:
        self._container.reload()
        return self._container.status

    def _is_connected(self) -> bool:
        self._container.reload()
        return self._network.name in self._container.attrs["NetworkSettings"]["Networks"]


@contextmanager
def node_container(name: str, project: str | None = None) -> Iterator[NodeContainer]:
    """A node's container on the engine of ``DOCKER_HOST``. Only earmesh's own are ever found."""
    labels = [NODE_LABEL, f"{_PROJECT_LABEL}={project}" if project else _PROJECT_LABEL]
    try:
        with closing(docker.from_env()) as client:
            nodes = client.containers.list(all=True, filters={"label": labels})
            named = [node for node in nodes if node.labels[NODE_LABEL] == name]
            if not named:
                known = ", ".join(sorted({node.labels[NODE_LABEL] for node in nodes})) or "none"
                raise InputError(f"no container runs the node {name!r}; there are: {known}")
            if len(named) > 1:
                projects = ", ".join(sorted(node.labels[_PROJECT_LABEL] for node in named))
                raise InputError(f"{projects} each have a node {name!r}; choose with --project")
            yield NodeContainer(client, named[0])
    except docker.errors.DockerException as error:
        raise InputError(f"the Docker engine of DOCKER_HOST failed: {error}") from None
