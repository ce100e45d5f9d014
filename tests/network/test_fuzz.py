"""Whatever an enrolled node sends is either used or counted."""

import msgpack
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from earmesh_protocol.messages import Block, MalformedError, Ping, pack, unpack
from network.fuzz import VALID, feed

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
EDGES = [-(2**63), -(2**62), -1, 0, 1, 4096, 2**36 - 1, 2**48 - 1, 2**62, 2**64 - 1]
integers = st.sampled_from(EDGES) | st.integers(-(2**63), 2**64 - 1)
values = st.recursive(
    st.none() | st.booleans() | integers | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=8,
)
FIELDS = msgpack.unpackb(VALID[0][0])


@seeded
@given(st.binary() | values.map(msgpack.packb))
def test_any_bytes_give_a_message_or_a_reason(data):
    for kind in (Block, Ping):
        try:
            message = unpack(kind, data)
        except MalformedError as error:
            assert error.reason in ("malformed", "version")
        else:
            assert unpack(kind, pack(message)) == message


@st.composite
def damaged_fields(draw):
    """A valid block's fields, with a few replaced: by anything, or by the like of themselves."""
    changes = {}
    for key in draw(st.sets(st.sampled_from([*"vnbqlcfsxtegd"]), min_size=1, max_size=3)):
        like = st.tuples(integers, integers, integers) if key == "e" else integers
        if isinstance(FIELDS.get(key), bytes):
            size = len(FIELDS[key])
            like = st.integers(0, 2**32).map(
                lambda seed, n=size: np.random.default_rng(seed).bytes(n)
            )
            like |= st.sampled_from([bytes(size), b"\xff" * size])
        changes[key] = draw(like | like | values)
    return changes


@settings(seeded, max_examples=100)
@given(st.dictionaries(st.integers(0, len(VALID) - 1), damaged_fields(), min_size=1))
def test_damaged_fields_leave_the_pipeline_sound(changes):
    feed(
        [
            msgpack.packb(msgpack.unpackb(step[0]) | changes.get(index, {}))
            for index, step in enumerate(VALID)
        ]
    )
