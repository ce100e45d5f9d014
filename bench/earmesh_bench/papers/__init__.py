"""`earmesh bench papers`: the experiments of Ke et al. (2017) and Asaei et al. (2014)."""

import logging
import os
import tempfile
from pathlib import Path

import click

from earmesh_bench.cases import FOLDER, read_speech

_PARTS = ("ke", "asaei", "ablation", "learning")


@click.command()
@click.argument("speech_folder", metavar="SPEECH", type=FOLDER)
@click.option("--only", type=click.Choice(_PARTS), multiple=True)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="papers",
    show_default=True,
    help="The folder for the plots.",
)
@click.option(
    "--trials",
    type=click.IntRange(1),
    default=100,
    show_default=True,
    help="For Ke et al.'s Table 1; the other experiments scale with it.",
)
@click.option("--updates", type=click.IntRange(1), default=5000, show_default=True)
def command(
    speech_folder: Path, only: tuple[str, ...], out: Path, trials: int, updates: int
) -> None:
    """Both papers' tables and figures, an ablation, and the effect of learning."""
    from earmesh_bench.papers import ablation, asaei, ke, learning

    speech, parts = read_speech(speech_folder), only or _PARTS
    out.mkdir(parents=True, exist_ok=True)
    logging.getLogger("earmesh_center.fingerprint").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as cache:  # dozens of dictionaries, of no later use
        os.environ["XDG_CACHE_HOME"] = cache
        if "ke" in parts:
            ke.run(speech, out, trials)
        if "asaei" in parts:
            asaei.run(speech, out, max(trials // 10, 1))
        if "ablation" in parts:
            ablation.run(speech, max(trials // 2, 1))
        if "learning" in parts:
            learning.run(speech, out, max(trials // 2, 1), updates)
