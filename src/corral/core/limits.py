"""Bounds on a request. Each is far above real use, and below what stalls or kills the engine."""

from corral.core.units import MIB

PROMPT_BYTES = 8 * MIB
MESSAGES = 10_000
STOP_STRINGS = 64
STOP_LENGTH = 1024
LOGIT_BIASES = 4096
PENALTY_WINDOW = 65_536
TOP_LOGPROBS = 100
REPLIES = 64
TOOLS = 512
CALLS_PER_REPLY = 32
IMAGES = 64
IMAGE_BYTES = 64 * MIB
IMAGE_PIXELS = 64_000_000
