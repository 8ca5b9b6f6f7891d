import sys

import pytest

from corral.core.util.units import GIB, MIB
from corral.engine.gpu.hardware import find_cards
from corral.engine.gpu.hardware.card import Card
from corral.engine.gpu.recipes import System, backends_for, recipes_for
from corral.engine.process import child

PCI_IDS = """\
1002  Advanced Micro Devices, Inc. [AMD/ATI]
\t15bf  Phoenix1
# A comment.
\t744c  Navi 31 [Radeon RX 7900 XTX]
\t\t1da2 e471  A board
8086  Intel Corporation
\t2684  Not a GPU of NVIDIA's
"""
REGISTRY = r"""
HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control\Class\{4d36e968}\0000
    DriverDesc    REG_SZ    Intel(R) UHD Graphics 770
    DriverVersion    REG_SZ    32.0.101.6129
    MatchingDeviceId    REG_SZ    PCI\VEN_8086&DEV_4680

HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control\Class\{4d36e968}\0001
    DriverDesc    REG_SZ    AMD Radeon RX 7800 XT
    DriverVersion    REG_SZ    32.0.12033.1030
    MatchingDeviceId    REG_SZ    pci\ven_1002&dev_747e&rev_c8
    HardwareInformation.qwMemorySize    REG_QWORD    0x400000000

HKEY_LOCAL_MACHINE\SYSTEM\CurrentControlSet\Control\Class\{4d36e968}\0002
    DriverDesc    REG_SZ    Microsoft Remote Display Adapter
    MatchingDeviceId    REG_SZ    RdpIdd_IndirectDisplay
"""


@pytest.fixture
def root(tmp_path, monkeypatch, driver):
    driver()
    monkeypatch.delenv("TEST_NVML")
    monkeypatch.delenv("GGML_DISABLE_VULKAN")
    write(tmp_path, {"usr/share/misc/pci.ids": PCI_IDS, "proc/sys/kernel/osrelease": "6.8.0\n"})
    return tmp_path


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))


def plug(root, address, ids, node=None, kind="0x030000", **files):
    device, (vendor, product) = root / "sys/bus/pci/devices" / address, ids.split(":")
    write(device, {"class": kind, "vendor": f"0x{vendor}\n", "device": f"0x{product}\n"} | files)
    if node:
        write(root, {f"dev/dri/renderD{node}": "", "drivers/amdgpu/bind": ""})
        write(device, {f"drm/renderD{node}/dev": ""})
        (device / "driver").symlink_to(root / "drivers/amdgpu")


def test_nvidias_driver_describes_its_gpus(root, driver, monkeypatch):
    plug(root, "0000:01:00.0", "10de:2684")
    (card,) = find_cards(root)
    assert (card.model, "driver is not installed" in card.problem) == ("NVIDIA GPU 10de:2684", True)
    driver("12.1 0 0 NVIDIA GB10", "8.9 24564 20000 NVIDIA GeForce RTX 4090", cuda=12080)
    big, shared = find_cards(root)
    assert str(big) == (
        "NVIDIA GeForce RTX 4090, 24.0 GiB, compute capability 8.9, driver 549.1, CUDA 12.8"
    )
    assert (big.free_bytes, big.pci_address, big.problem) == (20000 * MIB, "0000:02:00.0", None)
    assert (shared.architecture, shared.free_bytes) == ("12.1", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert find_cards(root) == []


def test_linux_describes_the_others(root):
    memory = {"mem_info_vram_total": 24 * GIB, "mem_info_vram_used": GIB}
    plug(root, "0000:00:02.0", "8086:4680")
    plug(root, "0000:00:0b.0", "8086:7d1d", kind="0x120000")
    plug(root, "0000:00:14.0", "8086:7ae0", kind="0x0c0330")
    plug(root, "0000:01:00.0", "1002:15bf", 128, mem_info_vram_total=512 * MIB)
    plug(root, "0000:03:00.0", "1002:744c", 129, **memory, mem_info_vram_vendor="hynix")
    plug(root, "0000:04:00.0", "1a03:2000")
    properties = "gfx_target_version 110000\ndrm_render_minor 129\n"
    write(root, {"sys/class/kfd/kfd/topology/nodes/1/properties": properties})
    own, apu, intel = find_cards(root)
    assert str(own) == "AMD Radeon RX 7900 XTX, 24.0 GiB, gfx1100, driver amdgpu 6.8.0"
    assert (own.free_bytes, own.problem) == (23 * GIB, None)
    assert (apu.model, apu.is_integrated, intel.is_integrated) == ("AMD Phoenix1", True, True)
    assert "/dev/dri" in intel.problem


@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_windows_describes_them_to_itself_and_to_wsl(root, monkeypatch, platform):
    (root / "listing").write_bytes(REGISTRY.replace("\n", "\r\n").encode())
    write(root, {"reg.exe": f"#!/bin/sh\n/bin/cat {root}/listing; exit 1", "dev/dxg": ""})
    (root / "reg.exe").chmod(0o755)
    monkeypatch.setenv("PATH", str(root))
    find_cards(root)
    monkeypatch.setattr(sys, "platform", platform)
    radeon, intel = find_cards(root)
    assert str(radeon) == "AMD Radeon RX 7800 XT, 16.0 GiB, driver 32.0.12033.1030"
    assert intel.is_integrated
    assert (radeon.problem is None) == (platform == "win32")


def nvidia(capability, cuda):
    return Card("NVIDIA", "A GPU", architecture=capability, cuda=cuda)


def amd(target, **fields):
    return Card("AMD", "A GPU", architecture=target, **fields)


BARE, OLD = {"glibc": (2, 39)}, {"glibc": (2, 28), "has_compiler": True}


@pytest.mark.parametrize(
    ("cards", "system", "expected"),
    [
        ([nvidia("8.9", (13, 0))], BARE, "cu132 vulkan"),
        # Its code for this GPU is PTX, which an older driver cannot compile.
        ([nvidia("9.0", (13, 0))], BARE, "cu128 vulkan"),
        ([nvidia("9.0", (13, 2))], BARE | {"has_compiler": True}, "cu132 cuda-13-90 vulkan"),
        ([nvidia("8.6", (12, 2))], BARE | {"has_compiler": True}, "cu128 vulkan"),
        ([nvidia("7.5", (12, 2))], BARE, "vulkan"),
        ([nvidia("8.9", (13, 2)), nvidia("6.1", (13, 2))], BARE, "cu128 vulkan"),
        ([nvidia("3.7", (11, 4))], BARE, "vulkan"),
        ([nvidia("8.0", (12, 4))], OLD | {"nvcc": ("nvcc", (12, 4))}, "cuda-toolkit-80"),
        ([nvidia("8.0", (12, 4))], OLD | {"nvcc": ("nvcc", (13, 0))}, ""),
        ([nvidia("8.9", (13, 0))], {"platform": "win32"}, "cu132 vulkan"),
        ([amd("gfx1100")], BARE, "vulkan"),
        ([amd("gfx1201")], BARE | {"rocm": ("/opt/rocm", (6, 4))}, "vulkan"),
        (
            [amd("gfx1201"), amd("gfx1036", is_integrated=True)],
            BARE | {"rocm": ("/opt/rocm", (7, 0))},
            "rocm-7.2.4 vulkan",
        ),
        ([amd("gfx942")], OLD | {"rocm": ("/opt/rocm", (7, 0))}, "rocm-gfx942"),
        ([Card("Intel", "Arc")], OLD | {"has_vulkan_sdk": True}, "vulkan-source"),
        ([], BARE, ""),
    ],
)
def test_the_builds_that_suit_a_machine(cards, system, expected):
    found = [r for each in backends_for(cards) for r in recipes_for(each, cards, System(**system))]
    assert " ".join(recipe.name for recipe in found) == expected


def test_windows_names_its_missing_runtime():
    said = child.explain(ImportError("DLL load failed while importing xllamacpp"), "win32")
    assert "MSVCP140.dll is missing" in said
    assert "Visual C++ Redistributable" in said
