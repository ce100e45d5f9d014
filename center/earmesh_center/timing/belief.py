"""How likely a pick is to be a real source."""

import math

from earmesh_center.timing.pick import Pick

SURE_ODDS = 3.0
"""From here on a source is sure enough to learn from."""
SCORE_SLOPE = 5.0
"""Log odds for each unit of the score's logarithm."""
GHOST_SCORE = 10.0
"""What the echoes of a source that was taken out reach."""
NOISE_SCORE = 7.2
"""Independent noise scores 4.1 ± 0.5 at its best place, and stays below this for hours."""
_FOCUS_M, _TIE = 1.0, 0.87


def log_odds(pick: Pick, strongest_score: float, nearest_m: float) -> float:
    """A logistic model, fitted to picks in simulated and measured rooms (`docs/method.md`).

    Parameters
    ----------
    strongest_score
        Of the window's first source; a loud one leaves louder ghosts.
    nearest_m
        Distance to the nearest stronger source, near which its floor and ceiling echoes focus.
    """
    score = max(pick.score, 1)
    if not pick.linked:
        odds = 4.0 * math.log(score) - 9.4
    else:
        odds = (
            SCORE_SLOPE * math.log(score)
            + 2.65 * math.log(max(pick.contrast, 1))
            - 3.7 * math.log(max(pick.rival_share, 0.5))
            + 2.85 * math.log(min(max(nearest_m, 0.01), 1.5))
            - 1.2 * math.log(max(strongest_score, score) / score)
            - 17.3
        )
        is_near = pick.rival_m is not None and math.dist(pick.rival_m, pick.point_m) < _FOCUS_M
        if is_near and pick.rival_share > _TIE:  # a source and its ghost, in either order
            odds = min(odds, 1.0)
    odds -= 16 * math.log(max(pick.bearings.common_mode if pick.bearings else 1, 1))
    return odds if score > NOISE_SCORE else min(odds, -6)
