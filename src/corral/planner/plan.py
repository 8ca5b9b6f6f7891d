"""What a worker is started with."""

from __future__ import annotations

from dataclasses import dataclass

from corral.gguf.draft_heads import HeadKind


@dataclass(frozen=True, slots=True)
class StateSize:
    """How large a saved slot is, checkpoints included."""

    token_bytes: int = 0
    window_token_bytes: int = 0
    window: int = 0
    fixed_bytes: int = 0

    def bytes_of(self, tokens: int) -> int:
        windowed = self.window_token_bytes * min(tokens, self.window)
        return self.token_bytes * tokens + windowed + self.fixed_bytes


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """What a worker takes of one device. `name` is `RAM`, or the engine's name for a GPU."""

    name: str
    free_bytes: int
    weights_bytes: int = 0
    kv_bytes: int = 0
    compute_bytes: int = 0
    """Scratch for a batch, and the engine itself."""
    snapshot_bytes: int = 0
    """The most that the prefix cache keeps in RAM."""

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes + self.snapshot_bytes


@dataclass(frozen=True, slots=True)
class Plan:
    context: int
    """The most tokens in one request, with its reply."""
    context_limit: int
    """The most that `context` could grow to, for this model on this machine."""
    tokens: int
    """Tokens in the KV cache, which all slots share."""
    slots: int
    batch: int
    threads: int
    speculates: bool = False
    draft_head: HeadKind | None = None
    """The kind of head that drafts, if the model has one and there is room for it."""
    drafts_alone: bool = False
    """Whether a slot may draft only while no other is at work, which takes the hooks."""
    gpu_layers: int = 0
    """As llama.cpp counts them: from the last one back, with the output as one more. The projector
    and the draft model go on a GPU whenever any layer does."""
    tensor_split: tuple[float, ...] = ()
    """How many of those each GPU holds. Empty where none holds any."""
    main_gpu: int = 0
    cpu_expert_layers: int = 0
    """The experts of this many first layers stay on the CPU."""
    mmap: bool = True
    repacks: bool = True
    """Whether llama.cpp may copy the CPU's weights into a layout of its own."""
    kv_type: str = "f16"
    flash_attention: bool = True
    checkpoints: int = 0
    """For each slot of a sliding-window or recurrent model, which cannot rewind without."""
    all_on_gpu: bool = False
    layers: int = 0
    """How many there are, counted as `gpu_layers` is."""
    shared_bytes: int = 0
    """The part of `ram_bytes` that integrated GPUs take."""
    state_size: StateSize = StateSize()
    devices: tuple[DeviceMemory, ...] = ()
    """RAM, then each GPU of the machine. What a GPU takes of unified memory is under RAM."""

    @property
    def ram_bytes(self) -> int:
        return sum(device.total_bytes for device in self.devices[:1])

    @property
    def vram_bytes(self) -> tuple[int, ...]:
        return tuple(device.total_bytes for device in self.devices[1:])

    @property
    def snapshot_bytes(self) -> int:
        return sum(device.snapshot_bytes for device in self.devices)

    @property
    def placement(self) -> tuple[int, int]:
        """Greater is faster."""
        return self.gpu_layers, -self.cpu_expert_layers

    def covers(self, context: int) -> bool:
        """A worker that is as large as it can be also covers a larger context."""
        return self.context >= min(context, self.context_limit)
