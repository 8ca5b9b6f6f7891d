"""What is planned and said for machines that have GPUs."""

from dataclasses import replace

import pytest

from corral.core.configuration.settings import LoadSettings
from corral.core.types.sampling import Sampling
from corral.core.util.units import GIB, MIB
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import Device
from corral.engine.client.device_sampling import DeviceSampling
from corral.engine.gpu import devices
from corral.engine.gpu.hardware.card import Card
from corral.planner.fit import fit
from corral.planner.machine import Gpu, Machine
from corral.runtime.models.gpu_hints import within_reach
from corral.runtime.workers.location import device_of, shortfall
from tests.planner.headers import parts

DENSE, MOE = parts(), parts(layer_bytes=32 * MIB, experts_bytes=512 * MIB)
ENGINE = Engine("gpu", "1", "gpu-1", may_use_gpus=True)


def machine(*sizes, ram=64):
    gpus = (Gpu(f"CUDA{at}", int(size * GIB), description="RTX") for at, size in enumerate(sizes))
    return Machine(ram * GIB, 4, tuple(gpus))


def planned(model, on, **settings):
    return fit(model, LoadSettings(**settings), 0, on)


def test_the_cpus_experts_get_a_larger_batch_where_it_costs_little():
    plan, usual = planned(MOE, machine(8)), planned(MOE, machine(8), batch=512)
    assert (plan.batch > 512, plan.gpu_layers) == (True, 33)
    assert 0 < plan.devices[0].weights_bytes <= 1.05 * usual.devices[0].weights_bytes
    assert plan.context_limit == usual.context_limit
    # Here it would push a large share of what is left off the GPU.
    nearly = planned(DENSE, machine(5.5))
    assert (nearly.batch, 25 < nearly.gpu_layers < 33) == (512, True)
    assert planned(MOE, machine(80)).batch == planned(MOE, machine()).batch == 512


@pytest.mark.parametrize(
    ("model", "on", "settings", "device", "cause"),
    [
        (DENSE, machine(24), {}, "RTX", None),
        (DENSE, machine(4, 4), {}, "2 x RTX", None),
        (DENSE, machine(24), {"gpu_layers": 9}, "RTX (9 of 33 layers) and CPU", "gpu_layers is 9"),
        (MOE, machine(8), {}, "RTX and CPU (the experts of", "holds only a part"),
        (DENSE, machine(0.5), {}, "CPU", "holds none of it"),
    ],
)
def test_where_a_model_runs(model, on, settings, device, cause):
    plan = planned(model, on, **settings)
    assert device_of(plan, on.gpus).startswith(device)
    said = shortfall(plan, LoadSettings(**settings))
    assert cause in said if cause else said is None


@pytest.mark.parametrize(
    ("on", "given", "kept"),
    [
        (machine(), {"gpu_layers": 99}, {}),
        (machine(2), {"gpu_layers": 99}, {}),
        (machine(24), {"gpu_layers": 0, "main_gpu": 1}, {"gpu_layers": 0}),
        (machine(24, 24), {"gpu_layers": 9, "main_gpu": 1}, {"gpu_layers": 9, "main_gpu": 1}),
    ],
)
def test_a_models_own_gpu_settings_hold_where_they_can(on, given, kept):
    settings = LoadSettings(**given)
    assert within_reach(DENSE, settings, given, 0, on) == LoadSettings(**kept)
    assert within_reach(DENSE, settings, (), 0, on) == settings


@pytest.fixture
def listing(tmp_path, monkeypatch):
    """Lists an engine's GPUs beside those cards, as a new process would. Counts the probes."""

    def list_gpus(found, cards, held=(), process=None):
        monkeypatch.setattr(devices, "find_cards", lambda: cards)
        monkeypatch.setattr(devices, "total_ram_bytes", lambda: 32 * GIB)
        monkeypatch.setattr(devices, "_ask", lambda engine: list_gpus.probes.append(1) or found)
        return (process or devices.Devices(tmp_path)).gpus(ENGINE, held)

    list_gpus.probes = []
    return list_gpus


def test_free_memory_comes_from_the_driver_with_no_probe(listing):
    found = [Device(f"CUDA{n}", "RTX", "gpu", 5, 24 * GIB, f"0000:0{2 - n}:00.0") for n in (0, 1)]
    cards = [
        Card("NVIDIA", "RTX", 24 * GIB, n * GIB, pci_address=f"0000:0{n}:00.0") for n in (1, 2)
    ]
    assert [gpu.free_bytes for gpu in listing(found, cards)] == [2 * GIB, GIB]
    cards[0] = replace(cards[0], free_bytes=7 * GIB)
    assert [gpu.free_bytes for gpu in listing(found, cards, [GIB])] == [3 * GIB, 7 * GIB]
    assert len(listing.probes) == 1


def test_with_no_counter_a_process_asks_once_and_again_after_a_failure(listing, tmp_path):
    found, own = [Device("Vulkan0", "Arc", "gpu", 6 * GIB, 16 * GIB)], devices.Devices(tmp_path)
    for held in ([4 * GIB], []):
        assert listing(found, [], held, own)[0].free_bytes == 10 * GIB
    assert len(listing.probes) == 1
    own.forget(ENGINE)
    assert listing(found, [], [], own)[0].free_bytes == 6 * GIB
    listing(found, [])
    assert len(listing.probes) == 3


def test_an_integrated_gpus_memory_counts_once(listing):
    # A binary lists it like any other.
    found = [Device("Vulkan0", "AMD Radeon Graphics (RADV PHOENIX)", "gpu", 3 * GIB, 16 * GIB)]
    apu = Card("AMD", "AMD Phoenix1", 512 * MIB, 100, is_integrated=True)
    gpus = listing(found, [apu])
    plan = planned(DENSE, Machine(8 * GIB, 4, gpus))
    assert (plan.all_on_gpu, plan.vram_bytes) == (True, (0,))
    assert 4.25 * GIB < plan.shared_bytes < plan.ram_bytes < 8 * GIB
    # Firmware has set more aside for it than is left as RAM.
    found = [replace(found[0], kind="igpu", total_bytes=112 * GIB)]
    (gpu,) = listing(found, [replace(apu, driver="2", memory_bytes=96 * GIB, free_bytes=90 * GIB)])
    assert (gpu.unified, gpu.free_bytes) == (False, 90 * GIB)


def test_which_requests_sample_on_the_device():
    sampler = DeviceSampling(least_tokens=40)
    usual = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1, presence_penalty=0)
    assert sampler.suits(usual, 100)
    assert not sampler.suits(usual, 30)
    assert not DeviceSampling().suits(usual, 10**6)
    for option in ({"seed": 0}, {"repetition_penalty": 1.1}, {"typical_p": 0.5}):
        assert not sampler.suits(Sampling(**option), 100)
    for _ in range(30):
        sampler.note_reply(5)
    assert not sampler.suits(usual, 100)
