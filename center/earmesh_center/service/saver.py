"""Keeps what the pipelines learn across restarts."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from earmesh_center.pipeline import Pipeline
from earmesh_center.state import State, StateFile

logger = logging.getLogger(__name__)


class Saver:
    """Restores at once, and saves in turns on a thread, so that a slow disk delays no fix."""

    def __init__(self, pipelines: list[Pipeline], folder: Path) -> None:
        self._zones = [(pipeline, StateFile(pipeline.site, folder)) for pipeline in pipelines]
        for pipeline, file in self._zones:
            pipeline.models.restore(file.load())
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._turn = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        for pipeline, file in self._zones:
            _save(file, pipeline.models.state())

    def save_next(self) -> None:
        """Start saving the next zone, unless the last is still being written."""
        if self._saving is None or self._saving.done():
            pipeline, file = self._zones[self._turn % len(self._zones)]
            self._saving = self._thread.submit(_save, file, pipeline.models.state())
            self._turn += 1


def _save(file: StateFile, state: State) -> None:
    try:
        file.save(state)
    except OSError as error:
        logger.warning("%s: what was learned is not saved: %s", file.path, error.strerror)
