"""What a plan aims for where no setting says otherwise."""

from corral.core.units import GIB, MIB

# Tokens in each slot at first. A request that needs more doubles it.
CONTEXT = 4096
ENCODER_CONTEXT = 512
# A model that cannot have this much does not fit.
LEAST_CONTEXT = 512

BATCH = 512
KV_TYPE = "f16"
FLASH_ATTENTION = True
# The engine takes two near the end of each prompt.
CHECKPOINTS = 2
# Off regardless where the CPU would repack weights, which would then be resident twice.
MMAP = True

# Slots are added while their caches stay within the larger of the next two, and within the last.
SLOTS = 8
KV_BUDGET_BYTES = GIB
KV_SHARE_OF_WEIGHTS = 0.5
KV_SHARE_OF_FREE = 0.25

# Left unplanned on each device, for the estimate's error and for other programs.
MARGIN_SHARE = 0.05
MARGIN_BYTES = 64 * MIB
