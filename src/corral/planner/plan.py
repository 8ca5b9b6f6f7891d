"""What a request needs from a worker, and what a worker is started with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Needs:
    """`context` is a wish: a worker that is as large as it can be also meets a larger one."""

    context: int = 0
    logprobs: bool = False

    def __or__(self, other: Needs) -> Needs:
        return Needs(max(self.context, other.context), self.logprobs or other.logprobs)


@dataclass(frozen=True, slots=True)
class DeviceMemory:
    """What a worker takes of one device. `name` is `RAM`, or the engine's name for a GPU."""

    name: str
    free_bytes: int
    weights_bytes: int = 0
    kv_bytes: int = 0
    compute_bytes: int = 0
    """Scratch for a batch, and the engine itself."""

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.compute_bytes


@dataclass(frozen=True, slots=True)
class Plan:
    context: int
    """Tokens in each slot."""
    context_limit: int
    """The most that `context` could grow to, for this model on this machine."""
    slots: int
    batch: int
    threads: int
    speculates: bool = False
    gpu_layers: int = 0
    """As llama.cpp counts them: from the last one back, with the output as one more. The projector
    and the draft model go on a GPU whenever any layer does."""
    tensor_split: tuple[float, ...] = ()
    """How many of those each GPU holds. Empty where none holds any."""
    main_gpu: int = 0
    cpu_expert_layers: int = 0
    """The experts of this many first layers stay on the CPU."""
    mmap: bool = True
    kv_type: str = "f16"
    flash_attention: bool = True
    checkpoints: int = 0
    """For each slot of a model whose memory cannot be rewound."""
    devices: tuple[DeviceMemory, ...] = ()
    """RAM, then each GPU of the machine. What a GPU takes of unified memory is under RAM."""

    @property
    def ram_bytes(self) -> int:
        return sum(device.total_bytes for device in self.devices[:1])

    @property
    def vram_bytes(self) -> tuple[int, ...]:
        return tuple(device.total_bytes for device in self.devices[1:])

    def covers(self, needs: Needs) -> bool:
        roomy = self.context >= min(needs.context, self.context_limit)
        return roomy and not (needs.logprobs and self.speculates)
