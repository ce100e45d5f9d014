"""When the center pings a node."""

from earmesh_protocol.messages import Block

_FIRST_BLOCKS = 16
_EVERY_BLOCKS = 4


def ping_due(block: Block) -> bool:
    """Whether to answer a block with a ping: each at first, then about once a second."""
    return block.sequence < _FIRST_BLOCKS or block.sequence % _EVERY_BLOCKS == 0
