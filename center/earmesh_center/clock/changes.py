"""Explains sounds that have stopped fitting: a counter has jumped, or a node has been moved.

Each explanation is solved in full, and taken only if its evidence is clearly the higher.
"""

from dataclasses import replace

import numpy as np

from earmesh_center.clock.history import History, Life
from earmesh_center.clock.solve import OFFSET, SHIFT, YAW, Solution, Sounds, Tolerance
from earmesh_center.clock.tally import Tally

_N_HEARINGS = 3
_MOST_TRIALS = 4
_CLEARLY = 10.0  # in log likelihood
_AS_GOOD = 4.0
_JUMP_SIGMA_S = 0.05
_ROOM_M = 10.0  # a longer jump is neither an echo nor a move
_N_PLACES = 3.0
_MOVED_M, _TURNED_RAD = 0.2, 0.35


def find_jumps(history: History, tally: Tally, best: Solution, tolerance: Tolerance) -> bool:
    """Cut the lives whose counters have jumped unannounced; say whether there were any.

    If the sounds cannot tell which of several nodes it was, all of them are cut.
    """
    trials = []
    for index in np.argsort(-np.abs(tally.share - 1))[: 2 * _MOST_TRIALS]:
        life = history.lives[index]
        agreed_s = tally.ends_s[tally.agrees[:, index] & tally.checked]
        if tally.support[index] < _N_HEARINGS or not len(agreed_s):
            continue
        at_odds = tally.linked[:, index] & ~tally.agrees[:, index]
        cuts = [(agreed_s[-1], at_odds & (tally.ends_s > agreed_s[-1]))]
        if not life.locked:
            cuts.append((agreed_s[0] - 0.01, at_odds & (tally.ends_s < agreed_s[0])))
        for cut_s, odd in cuts:
            if tally.n_hearings(odd) < _N_HEARINGS or len(trials) >= _MOST_TRIALS * 2:
                continue
            gain, jump_m = _try_cut(history, best, tolerance, life, float(cut_s))
            # Lost samples bring sound earlier. What comes later from one place may be its echo.
            if not -_ROOM_M < jump_m < 0 or tally.n_places(odd) >= _N_PLACES:
                trials.append((gain, jump_m, life, float(cut_s)))
    most = max((trial[0] for trial in trials), default=0.0)
    if most < _CLEARLY:
        return False
    trials = [trial for trial in trials if trial[0] > most - _AS_GOOD]
    for _, jump_m, life, cut_s in trials:
        after = _after(history, life, cut_s)
        after.suspect = abs(jump_m) < _ROOM_M and life.locked
        history.begin(after)
    return True


def find_move(
    history: History, sounds: Sounds, tally: Tally, best: Solution, tolerance: Tolerance
) -> bool:
    """Weigh the typed pose against a free one, for doubtful lives; say whether one has changed."""
    share = np.where(tally.weights @ tally.linked > _N_HEARINGS, tally.share, 1)
    doubtful = [
        index
        for index, life in enumerate(history.lives)
        if np.isinf(life.end_s) and (life.suspect or life.loose or share[index] < 0.6)
    ]
    trials = []
    for index in sorted(doubtful, key=lambda index: share[index])[:_MOST_TRIALS]:
        life = history.lives[index]
        if tally.n_places(tally.linked[:, index]) < _N_PLACES:
            continue
        lives = list(history.lives)
        lives[index] = replace(life, loose=not life.loose)
        other = replace(history, lives=lives).solve(sounds, tolerance)
        free, typed = (best, other) if life.loose else (other, best)
        gain, state = free.evidence - typed.evidence, free.states[index]
        far = np.linalg.norm(state[SHIFT][:2]) > _MOVED_M or abs(state[YAW]) > _TURNED_RAD
        if gain < -_AS_GOOD or (not far and tally.support[index] > 2 * _N_HEARINGS):
            life.suspect = False
            if life.loose:
                trials.append((np.inf, life))
        elif gain > _CLEARLY and far and not life.loose:
            trials.append((gain, life))
    if trials:
        life = max(trials, key=lambda trial: trial[0])[1]
        life.loose = not life.loose
    return bool(trials)


def _after(history: History, life: Life, cut_s: float) -> Life:
    assert life.state is not None
    coarse = replace(history.map_of(life.state), sigma_s=_JUMP_SIGMA_S, locked=False)
    return Life(life.node, cut_s, coarse, life.drift_sigma, life.end_s, loose=life.loose)


def _try_cut(
    history: History, best: Solution, tolerance: Tolerance, life: Life, cut_s: float
) -> tuple[float, float]:
    """The gain in evidence from a cut, and by how much the sound then comes earlier."""
    index = history.lives.index(life)
    lives = list(history.lives)
    lives.insert(index + 1, _after(history, life, cut_s))
    trial = replace(history, lives=lives)
    solution = trial.solve(trial.sounds(), tolerance)
    jump_m = solution.states[index + 1, OFFSET] - solution.states[index, OFFSET]
    return solution.evidence - best.evidence, float(jump_m)
