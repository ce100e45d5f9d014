"""Gives the fixes of successive windows their ids and velocities."""

from earmesh_center.model import Fix
from earmesh_center.options import Options
from earmesh_protocol.messages import Source


class Tracker:
    def __init__(self, options: Options) -> None:
        self._last: dict[int, Fix] = {}

    def update(self, time_s: float, end_s: float, fixes: list[Fix]) -> tuple[Source, ...]:
        sources = []
        free = dict(self._last)
        for fix in fixes:
            gaps = {i: float(((f.position_m - fix.position_m) ** 2).sum()) for i, f in free.items()}
            near = [i for i in sorted(gaps, key=gaps.__getitem__) if gaps[i] < 0.25]
            number = near[0] if near else len(self._last) + 1
            free.pop(number, None)
            self._last[number] = fix
            x, y, z = fix.position_m.round(4).tolist()
            sources.append(
                Source(
                    id=number,
                    x=x,
                    y=y,
                    z=z,
                    sigma=round(fix.sigma_m, 4),
                    name=fix.name,
                    strength=round(fix.strength, 1),
                    ambiguous=fix.ambiguous,
                )
            )
        return tuple(sources)
