"""`earmesh locate`."""

from collections.abc import Iterator
from pathlib import Path

import click

from earmesh.cli.common import FILE, pipeline_options
from earmesh.cli.output import output_options, printer, progress
from earmesh.takes import check_channels, locate_file
from earmesh_center.options import Options
from earmesh_node.audiofile import AudioFile
from earmesh_protocol.messages import Location
from earmesh_protocol.site import Site
from earmesh_protocol.sitefile import load_site


@click.command()
@click.argument("site_path", metavar="SITE", type=FILE)
@click.argument("takes", metavar="[FILE]...", nargs=-1, type=click.Path(dir_okay=False))
@pipeline_options
@output_options
def command(
    site_path: Path,
    takes: tuple[str, ...],
    options: Options,
    csv_path: Path | None,
    plot_path: Path | None,
) -> None:
    """Locate the sources in recordings.

    Each FILE is a separate take on one clock, with all channels in the site's order.
    """
    site = load_site(site_path)
    with printer(site, csv_path, plot_path) as show:
        for location in _in_takes(site, takes, options):
            show(location)


def _in_takes(site: Site, paths: tuple[str, ...], options: Options) -> Iterator[Location]:
    total_s = 0.0
    for path in paths:  # refuse a bad file now, and not after an hour's work on the others
        with AudioFile(path) as file:
            check_channels(site, file.n_channels, path)
            total_s += file.n_samples / file.rate_hz
    with progress("Locating", total_s) as advance:
        for path in paths:
            yield from locate_file(site, path, options, advance)
