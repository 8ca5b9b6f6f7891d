"""Bounds on a request. Each is far above real use, and below what stalls or kills the engine."""

from corral.core.util.units import MIB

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
ALL_IMAGE_BYTES = 512 * MIB
FILES = 64
FILE_BYTES = 64 * MIB
PDF_PAGES = 1000
# Of a text that cannot be cut into parts: the engine's time grows with their square.
SPECIAL_TOKENS = 20_000

# These hold only for remote callers.
HEAD_BYTES = 64 * 1024
JSON_DEPTH = 128
# All of a body but its images, which are several times cheaper to parse.
JSON_TEXT_BYTES = 32 * MIB
# A context of 2**20 token ids, and room for the rest.
JSON_VALUES = 1_100_000
JSON_STRUCTURES = 300_000
# The items of one list, unless they are numbers, and the fields of one object.
JSON_WIDTH = MESSAGES
NAME_LENGTH = 4096
TEXTS_TO_EMBED = 100_000
LISTED_PIECES = 2**17
CACHE_SALT = 1024
"""Characters in a `cache_salt`."""
