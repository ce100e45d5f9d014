"""Locates the sources in a take with one file a node, each on a clock of its own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from earmesh_center.clock.take import aligned
from earmesh_center.geometry import Geometry
from earmesh_center.options import Options
from earmesh_center.pipeline import Pipeline
from earmesh_node.audiofile import AudioFile
from earmesh_node.frontend import Frontend
from earmesh_protocol.codec import Payload
from earmesh_protocol.errors import InputError
from earmesh_protocol.messages import Block, Location
from earmesh_protocol.site import Site


def locate_recordings(
    site: Site,
    paths: Mapping[str, str | Path],
    options: Options | None = None,
    progress: Callable[[float], None] = lambda seconds: None,
) -> Iterator[Location]:
    """The locations in the nodes' files, as they are read. Memory does not grow with their length.

    The files may start up to about 10 s apart, and differ in rate and length. Nodes without a
    file are left out. Times count from the start of the file of the site's first node.
    ``progress`` is told the length of each piece that has been worked through.
    """
    options = options or Options()
    site = recorded_part(site, paths)
    with open_recordings(site, paths) as files:
        player = aligned(Geometry.of(site), encoded(site, files, options.payload))
        pipeline = Pipeline(site, options, player)
        named = {"file": str(paths[site.nodes[0].name])}
        done_ns = 0
        for _, block, time_ns in player.arrivals():
            yield from (line.model_copy(update=named) for line in pipeline.push(block, time_ns))
            progress((time_ns - done_ns) / 1e9)
            done_ns = time_ns
        yield from (line.model_copy(update=named) for line in pipeline.finish())


def recorded_part(site: Site, paths: Mapping[str, str | Path]) -> Site:
    """The site with only the nodes that have a file. An unknown name is refused."""
    names = [node.name for node in site.nodes]
    for name, path in paths.items():
        if name not in names:
            raise InputError(f"{path}: the site has no node {name!r}; it has {', '.join(names)}")
    if not paths:
        raise InputError("no node has a file")
    return site.model_copy(update={"nodes": tuple(n for n in site.nodes if n.name in paths)})


@contextmanager
def open_recordings(site: Site, paths: Mapping[str, str | Path]) -> Iterator[list[AudioFile]]:
    """Each node's file, in the site's order. One with the wrong channels is refused."""
    with ExitStack() as stack:
        files = [stack.enter_context(AudioFile(paths[node.name])) for node in site.nodes]
        for node, file in zip(site.nodes, files, strict=True):
            if file.n_channels != len(node.mics_m):
                raise InputError(
                    f"{paths[node.name]}: {file.n_channels} channels, "
                    f"but node {node.name!r} has {len(node.mics_m)} microphones"
                )
        yield files


def encoded(site: Site, files: list[AudioFile], payload: Payload) -> list[Iterator[Block]]:
    """Each node's blocks, as it would have sent them."""

    def blocks(name: str, file: AudioFile) -> Iterator[Block]:
        frontend = Frontend(name, file.n_channels, file.rate_hz, payload=payload)
        for chunk in file.chunks(round(file.rate_hz)):
            yield from frontend.push(chunk)
        yield from frontend.flush()

    return [blocks(node.name, file) for node, file in zip(site.nodes, files, strict=True)]
