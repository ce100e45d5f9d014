"""The interface between the pipeline and the models: steps in, fixes out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from earmesh_center.clock.base import ClockMap
from earmesh_center.stream import Stream
from earmesh_protocol.arrays import Bools, Floats


@dataclass(frozen=True, eq=False)
class Feed:
    """One node as a step sees it."""

    stream: Stream
    clock: ClockMap


@dataclass(frozen=True, eq=False)
class Step:
    """The 256 ms that end at ``end_s`` on the common clock. Valid until the next step."""

    end_s: float
    feeds: tuple[Feed | None, ...]  # per node; None when its sound did not arrive
    usable: Bools  # (n_mics,): arrived, healthy and trusted
    polarity: Floats  # (n_mics,): -1 for a microphone that was found to be wired upside down


@dataclass(frozen=True, eq=False)
class Arrivals:
    """When one sound reached each microphone, up to a constant that all of them share."""

    time_s: Floats  # (n_mics,), on the common clock
    sigma_s: Floats  # (n_mics,), of the measurement alone; infinite where there is none


@dataclass(frozen=True, eq=False)
class Fix:
    """One source in one window, before tracking."""

    position_m: Floats  # (3,)
    covariance_m2: Floats  # (3, 3); zero along an axis that is not searched
    strength: float
    """How far the source stands out, in standard deviations of the background."""
    time_s: float
    """The centre of the sound that gave the fix, on the common clock."""
    duration_s: float = 0.0
    """How much of the window that sound filled."""
    is_event: bool = False
    """All of it lies in one instant, as a clap's does."""
    arrivals: Arrivals | None = None
    confirmed: bool = False
    """Sure enough to learn from: locked clocks, a clear peak and a good fit."""
    ambiguous: bool = False
    name: str | None = None
    walker: int | None = None
    """The same for all fixes that the model has followed along one path."""
    velocity_m_s: Floats | None = None  # (3,), once that path is known to move

    @cached_property
    def sigma_m(self) -> float:
        """One standard deviation along the least certain direction."""
        return float(np.sqrt(np.linalg.eigvalsh(self.covariance_m2)[-1]))


class Model(Protocol):
    """A dictionary with its solver. It keeps the window that its options ask for."""

    def push(self, step: Step) -> None:
        """Take in one more step. Steps come in order, but an outage skips some."""

    def locate(self) -> list[Fix]:
        """The sources in the current window, strongest first."""
