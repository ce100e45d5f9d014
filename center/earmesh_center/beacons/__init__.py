"""Known signals, each found by a matched filter on the sketch; see `docs/beacons.md`."""
