import numpy as np
import pytest

from earmesh_bench import tours
from earmesh_sim.render import render
from earmesh_sim.scene import Scene, box_site


@pytest.fixture(scope="package")
def toured():
    """A scene of 24 places, and its sound on one clock."""
    site = box_site(rt60=0.2)
    sources = tuple(tours.tour(site, [], np.random.default_rng(3), 24))
    scene = Scene(site=site, sources=sources, duration=48)
    return scene, render(scene)
