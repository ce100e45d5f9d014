"""The tables and figures of Ke et al. (2017), with the printed methods and with earmesh."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from earmesh_bench.cases import Errors
from earmesh_bench.papers import printed, setups
from earmesh_bench.papers.setups import Trial
from earmesh_center.options import ModelName, Options
from earmesh_protocol.arrays import Floats
from earmesh_protocol.site import Site
from earmesh_sim.scene import box_site

SNRS_DB: tuple[float, ...] = (0, 5, 10, 20, 30)
RT60S_S = (0.0, 0.15, 0.3, 0.45, 0.6)
_MODELS: tuple[ModelName, ...] = ("fingerprint", "auto")
_SEED = 2017


@dataclass(frozen=True)
class Score:
    errors: Errors
    cpu_s: float
    """The median for one take, from audio to position, once the dictionary is built."""
    slowest_s: float
    """For the fingerprint model, a take that had to build the dictionary."""


Scores = dict[str, Score]


def measure(site: Site, references: list[Floats], snr_db: float, count: int) -> Scores:
    """Every method on the same takes. earmesh is told neither the start, noise nor count."""
    errors_m, cpu_s = defaultdict(list), defaultdict(list)
    trials = setups.trials_of(site, references, snr_db, count, np.random.default_rng(_SEED))
    for _, group in groupby(trials, key=lambda trial: id(trial.reference)):
        methods: dict[str, Callable[[Trial], Floats]] = {}
        for trial in group:
            methods = methods or _methods(site, trial.reference)
            for name, locate_m in methods.items():
                started_s = time.process_time()
                errors_m[name].append(setups.error_m(locate_m(trial), trial))
                cpu_s[name].append(time.process_time() - started_s)
    return {
        n: Score(Errors.of(errors_m[n]), float(np.median(cpu_s[n])), max(cpu_s[n]))
        for n in errors_m
    }


def run(speech: list[Floats], out: Path, trials: int) -> None:
    """Print Tables 1 and 2, and draw Figures 4 to 6."""
    references = setups.clips(speech, np.random.default_rng(_SEED), 2 * setups.N_CLIPS)
    paper, few = setups.paper_site(), max(trials // 5, 1)
    _table("Table 1, anechoic", trials, measure(setups.paper_site(0), references, 10, trials))
    _table("Table 1, RT60 0.3 s", trials, table := measure(paper, references, 10, trials))
    office, count = box_site(size=(6.33, 5.15, 2.65), rt60=0.35), max(trials // 4, 1)
    some = references[: setups.N_CLIPS]
    _table("Table 2, simulated", count, measure(office, some, 10, count))
    by_snr = {snr_db: measure(paper, some, snr_db, few) for snr_db in SNRS_DB}
    _curves("SNR (dB)", few, by_snr).savefig(out / "ke-figure-4.png")
    by_rt60 = {
        rt60_s: by_snr[10] if rt60_s == 0.3 else measure(setups.paper_site(rt60_s), some, 10, few)
        for rt60_s in RT60S_S
    }
    _curves("RT60 (s)", few, by_rt60).savefig(out / "ke-figure-5.png")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar(list(table), [score.cpu_s for score in table.values()])
    axes.set(ylabel="CPU for one take (s)")
    figure.savefig(out / "ke-figure-6.png")


def _methods(site: Site, reference: Floats) -> dict[str, Callable[[Trial], Floats]]:
    def from_start(method: printed.Method, trial: Trial) -> Floats:
        return method.locate_m(trial.audio[trial.start :][: len(reference)])

    methods: dict[str, Callable[[Trial], Floats]] = {
        name: partial(from_start, make(site, reference)) for name, make in printed.METHODS.items()
    }
    for model in _MODELS:
        options = Options(window_s=None, references={"clip": reference}, model=model)
        methods[f"earmesh {model}"] = partial(setups.locate_m, site, options=options)
    return methods


def _table(title: str, trials: int, scores: Scores) -> None:
    print(f"\nKe et al., {title}, 10 dB, {trials} trials")
    print(f"{'':22}{'mean':>9}{'RMSE':>9}{'failures':>10}{'no fix':>8}{'CPU':>9}{'slowest':>9}")
    for name, score in scores.items():
        e, times = score.errors, f"{score.cpu_s:7.3f} s{score.slowest_s:7.3f} s"
        lengths = f"{e.mean_m:7.3f} m{e.rmse_m:7.3f} m"
        print(f"{name:22}{lengths}{e.failures:10.0%}{e.missing:8.0%}{times}", flush=True)


def _curves(label: str, trials: int, scores: dict[float, Scores]) -> Figure:
    print(f"\nKe et al., RMSE in metres (failures) against {label}, {trials} trials each")
    print(f"{'':22}" + "".join(f"{value:>14}" for value in scores))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in next(iter(scores.values())):
        errors = [row[name].errors for row in scores.values()]
        print(f"{name:22}" + "".join(f"{e.rmse_m:7.3f} ({e.failures:4.0%})" for e in errors))
        axes.semilogy(list(scores), [e.rmse_m for e in errors], "o-", label=name)
    axes.set(xlabel=label, ylabel="RMSE (m)")
    figure.legend(loc="outside right center")
    return figure
