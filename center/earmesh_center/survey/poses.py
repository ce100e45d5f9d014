"""Solves the nodes' poses together with their clocks, from the sightings that align them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from earmesh_center.clock.aligner import EXACT, TAPED, Aligner
from earmesh_center.clock.facing import Facing, turned
from earmesh_center.clock.history import History
from earmesh_center.clock.solve import N_STATES, SHIFT, YAW, Solution, Sounds, Tolerance
from earmesh_center.clock.tally import Tally
from earmesh_center.geometry import Geometry, distances_m
from earmesh_center.model import Step
from earmesh_center.survey.result import KnownPoint, NodeSurvey, Survey
from earmesh_protocol.arrays import Bools, Floats
from earmesh_protocol.constants import BLOCK_S

Listening = Callable[[Geometry, Aligner], Iterator[Step]]
"""Plays the take once from its start, and gives the aligner each node's coarse line."""

ROUGH = TAPED._replace(shift_m=0.1, yaw_rad=0.18)
_GUESSED = TAPED._replace(shift_m=0.3, yaw_rad=0.3)
_CAPACITY = 600
_KNOWN_SIGMA_M = 0.01
_FAR_M = 0.8  # from a known point, for its sound as the typed frame places it
_EDGE_S = 0.25  # of a known stretch, where a sighting may belong to the sound beside it
_KEEP = 4.0  # the log likelihood by which other poses must beat the typed ones
_N_PLACES = 6.0
_USEFUL_M = 0.08  # in the distances; rough poses are 0.14 m off
_N_NEIGHBOURS = 3
_FITTING = 0.4  # the share of the sounds that must fit


def survey(geometry: Geometry, listening: Listening, known: Sequence[KnownPoint] = ()) -> Survey:
    """The poses that fit the sound, with the typed ones as the prior and the frame.

    The take is heard once to mend each grossly wrong layout, once to find the poses roughly, and
    once more with the beams steered by those poses.
    """
    facings: dict[int, Facing] = {}
    aligner, start_s = _hear(geometry, listening)
    while facing := _worst_facing(aligner, geometry.n_nodes, facings):
        facings[facing[0]] = facing[1]
        geometry = _with(geometry, facing[0], facing[1].of(_levers_m(geometry, facing[0])))
        aligner, start_s = _hear(geometry, listening)
    known = [p._replace(start_s=p.start_s + start_s, stop_s=p.stop_s + start_s) for p in known]
    found = _conclude(aligner.history, known, facings)
    if found.is_enough:
        better = replace(geometry, mics_m=np.concatenate([node.mics_m for node in found.nodes]))
        if (better.array_of_mic == geometry.array_of_mic).all():
            history = _hear(better, listening)[0].history
            found = _conclude(replace(history, geometry=geometry), known, facings)
    return replace(
        found,
        unheard=[
            p._replace(start_s=p.start_s - start_s, stop_s=p.stop_s - start_s)
            for p in found.unheard
        ],
    )


def _hear(geometry: Geometry, listening: Listening) -> tuple[Aligner, float]:
    """An aligner that has heard the whole take, and the common time at which that began."""
    aligner, start_s = Aligner(geometry, (ROUGH,), _CAPACITY), 0.0
    for index, step in enumerate(listening(geometry, aligner)):
        if index == 0:
            start_s = step.end_s - BLOCK_S
        elif index % 2:
            aligner.listen(step)
    aligner.update()
    return aligner, start_s


def _worst_facing(
    aligner: Aligner, n_nodes: int, mended: dict[int, Facing]
) -> tuple[int, Facing] | None:
    verdicts = {node: aligner.compass.better(node) for node in range(n_nodes) if node not in mended}
    wrong = [(gain, node, facing) for node, (gain, facing) in verdicts.items() if facing]
    return max(wrong)[1:] if wrong else None


def _levers_m(geometry: Geometry, node: int) -> Floats:
    return geometry.mics_m[geometry.mics_of_node[node]] - geometry.centres_m[node]


def _with(geometry: Geometry, node: int, levers_m: Floats) -> Geometry:
    mics_m = geometry.mics_m.copy()
    mics_m[geometry.mics_of_node[node]] = geometry.centres_m[node] + levers_m
    return replace(geometry, mics_m=mics_m)


def _conclude(history: History, known: list[KnownPoint], facings: dict[int, Facing]) -> Survey:
    geometry, nodes = history.geometry, range(history.geometry.n_nodes)
    states, covariance = np.zeros((len(nodes), N_STATES)), np.zeros((len(nodes), N_STATES) * 2)
    n_places, unheard, confirmed = np.zeros(len(nodes)), known, False
    surveyed, sigma_m = np.zeros(len(nodes), bool), np.inf
    if history.sightings:
        history = replace(history, lives=[replace(life, locked=False) for life in history.lives])
        sounds = history.sounds()
        sounds, unheard = _pinned(history, sounds, _converged(history, sounds, ROUGH), known)
        best, confirmed = _likeliest(history, sounds)
        tally = Tally.of(history, sounds, best)
        heard = [history.present[node] for node in nodes if node in history.present]
        present, lives = [life.node for life in heard], [history.lives.index(x) for x in heard]
        for index, life in enumerate(history.lives):
            n_places[life.node] = max(n_places[life.node], tally.n_places(tally.agrees[:, index]))
        states[present] = best.states[lives]
        inverse = np.linalg.inv(best.precision).reshape(best.states.shape * 2)
        covariance[np.ix_(present, range(N_STATES), present)] = inverse[lives][:, :, lives]
        surveyed = n_places >= _N_PLACES
        sigma_m = _distance_sigma_m(geometry, covariance, surveyed)
        surveyed &= sigma_m < _USEFUL_M and bool(np.median(tally.share[lives]) > _FITTING)
    states *= (surveyed & (not confirmed))[:, None]
    sigmas = np.sqrt(np.einsum("aiai->ai", covariance))
    return Survey(
        nodes=[
            NodeSurvey(
                mics_m=geometry.centres_m[node]
                + states[node, SHIFT]
                + turned(_levers_m(geometry, node), states[node, YAW]),
                shift_m=states[node, SHIFT],
                shift_sigma_m=sigmas[node, SHIFT],
                yaw_rad=float(states[node, YAW]),
                yaw_sigma_rad=float(sigmas[node, YAW]),
                facing=facings.get(node),
                n_places=float(n_places[node]),
                is_surveyed=bool(surveyed[node]),
            )
            for node in nodes
        ],
        n_places=float(n_places.max()),
        distance_sigma_m=sigma_m,
        is_confirmed=confirmed and bool(surveyed.any()),
        unheard=unheard,
    )


def _converged(
    history: History, sounds: Sounds, tolerance: Tolerance, warm: Solution | None = None
) -> Solution:
    solution = history.solve(sounds, tolerance, warm)
    for _ in range(3):
        solution = history.solve(sounds, tolerance, solution)
    return solution


def _likeliest(history: History, sounds: Sounds) -> tuple[Solution, bool]:
    """The best solution with free poses, and whether the typed poses do as well."""
    rough = _converged(history, sounds, ROUGH)
    by_site = []
    for site in (EXACT, TAPED, ROUGH, _GUESSED):
        sites = [site._replace(height_m=t.height_m, path_m=t.path_m) for t in (EXACT, TAPED)]
        by_site.append([_converged(history, sounds, tolerance, rough) for tolerance in sites])
    typed, *free = (max(part, key=lambda solution: solution.evidence) for part in by_site)
    best = max(free, key=lambda solution: solution.evidence)
    return best, best.evidence < typed.evidence + _KEEP


def _pinned(
    history: History, sounds: Sounds, free: Solution, known: list[KnownPoint]
) -> tuple[Sounds, list[KnownPoint]]:
    """The sounds with those from known points held there, and the points that have none."""
    places_m, spreads_m, unheard = sounds.places_m.copy(), sounds.spreads_m.copy(), []
    times_s = history.now_s + sounds.age_s
    agrees = Tally.of(history, sounds, free).agrees.any(axis=1)
    for point in known:
        edge_s = min(_EDGE_S, (point.stop_s - point.start_s) / 8)
        own = agrees & (times_s > point.start_s + edge_s) & (times_s < point.stop_s - edge_s)
        apart_m = (free.places_m - point.position_m) * history.geometry.searched
        own &= np.linalg.norm(apart_m, axis=1) < _FAR_M
        if own.any():  # they share one measurement of the place, so each holds only a part of it
            places_m[own], spreads_m[own] = point.position_m, _KNOWN_SIGMA_M * np.sqrt(own.sum())
        else:
            unheard.append(point)
    return replace(sounds, places_m=places_m, spreads_m=spreads_m), unheard


def _distance_sigma_m(geometry: Geometry, covariance: Floats, chosen: Bools) -> float:
    """The mean deviation of the distances from each chosen node to its nearest neighbours."""
    nodes = np.flatnonzero(chosen)
    if len(nodes) < 2:
        return np.inf
    centres_m = geometry.centres_m[nodes]
    neighbours = np.argsort(distances_m(centres_m, centres_m), axis=1)[:, 1 : 1 + _N_NEIGHBOURS]
    a, b = nodes.repeat(neighbours.shape[1]), nodes[neighbours.ravel()]
    along = geometry.centres_m[a] - geometry.centres_m[b]
    along /= np.linalg.norm(along, axis=1, keepdims=True) + 1e-9
    shifts = covariance[:, SHIFT, :, SHIFT]
    apart_m2 = shifts[a, :, a] + shifts[b, :, b] - shifts[a, :, b] - shifts[b, :, a]
    return float(np.sqrt(np.vecdot(along, np.matvec(apart_m2, along))).mean())
