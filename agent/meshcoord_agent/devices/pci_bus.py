"""PCI devices, as sysfs shows them."""

from pathlib import Path

DEVICES = Path("/sys/bus/pci/devices")


def addresses() -> list[str]:
    return sorted(path.name for path in DEVICES.glob("*"))


def attribute(address: str, name: str) -> str:
    try:
        return (DEVICES / address / name).read_text().strip()
    except OSError:
        return ""


def numa_node(address: str) -> int | None:
    node = attribute(address, "numa_node")
    return int(node) if node.isdecimal() else None


def iommu_group(address: str) -> int:
    """The number of its /dev/vfio node, or -1."""
    name = (DEVICES / address / "iommu_group").resolve().name
    return int(name) if name.isdecimal() else -1


def unique_name(address: str) -> str:
    """A name that no device of another machine has, for one that has no UUID."""
    machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{machine}-{address}"
