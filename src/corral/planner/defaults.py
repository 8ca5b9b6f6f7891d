"""What a plan aims for where no setting says otherwise."""

from corral.core.util.units import MIB

# The context that comes before any layer on a GPU. A request that needs more doubles it.
CONTEXT = 4096
ENCODER_CONTEXT = 512
# A model that cannot have this much does not fit.
LEAST_CONTEXT = 512

BATCH = 512
# For a long prompt, a GPU copies in the CPU's weights once for each batch. These sizes are taken
# where their scratch leaves the CPU no more than this share of weights beyond what it had.
LARGE_BATCHES = (2048, 1024)
LARGE_BATCH_COST = 0.05
KV_TYPE = "f16"
FLASH_ATTENTION = True
# Doing without takes memory, so flash attention must measure below this share of the speed.
SLOW_FLASH = 0.9
# The engine takes two near the end of each prompt.
CHECKPOINTS = 2
# Off regardless where the CPU would repack weights, which would then be resident twice.
MMAP = True
# The most tokens drafted at a time, from the prompt's own text.
DRAFT_TOKENS = 15
# The same for a draft head or a draft model, each of whose guesses costs a pass of its own.
HEAD_TOKENS = 3
# With more slots at work than this, the engine takes a head's wrong drafts back wrongly from a
# recurrent model.
ROLLBACK_SLOTS = 2
# A draft's cache is small, so the setting `kv_type` is for the model's cache alone.
DRAFT_KV_TYPE = "f16"

# The most slots. Where a CPU computes, there is one for each core, within these bounds.
CPU_SLOTS = (8, 32)
GPU_SLOTS = 64
# The KV cache has at least this many tokens for each slot.
TOKENS_PER_SLOT = 2048

# Of the memory that the smallest plan leaves free, the shares for a larger KV cache and for
# snapshots. The rest is for a second model and, in RAM, for every other program.
KV_SHARE_OF_VRAM = 1 / 2
KV_SHARE_OF_RAM = 1 / 4
SNAPSHOT_SHARE_OF_RAM = 1 / 8

# Left unplanned on each device, for the estimate's error and for other programs.
MARGIN_SHARE = 0.05
MARGIN_BYTES = 64 * MIB

SHORTEST_DRAFT = 3
"""With the hook `drafts`, what a reply's drafts start at."""
SCORED_ROWS = 32
"""The rows of logits that the hook `scoring` adds, at least."""
