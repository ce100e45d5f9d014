"""Sizes and limits that both ends rely on."""

WIRE_VERSION = 1
RATE_HZ = 16_000
BLOCK_SAMPLES = 4096
BLOCK_S = BLOCK_SAMPLES / RATE_HZ
MAX_MICS = 16
