"""The block's encoder and decoder. Both are causal, streaming and free of I/O."""

from earmesh_protocol.codec.block import Decoded, Encoder, Payload, decode

__all__ = ["Decoded", "Encoder", "Payload", "decode"]
