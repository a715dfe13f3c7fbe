"""The published rates of common GPUs."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from deepspeed_rl.errors import InputError

FASTEST_PCIE_GB_PER_S = 64


class CardSpec(NamedTuple):
    """Matrix rates are for dense products that accumulate in fp32."""

    name: str
    memory_gb: int  # As the card is sold.
    free_gib: float  # About what is left beside CUDA's context.
    memory_gb_per_s: float
    tflops_16: float
    tflops_32: float  # Without TF32.
    link_gb_per_s: float  # In one direction, over NVLink or else PCIe.
    device_name: str  # As CUDA reports it.
    has_bf16: bool = True


# A name that fits several cards means the first.
CARDS = (
    CardSpec("T4", 16, 14, 320, 65, 8.1, 16, "Tesla T4", has_bf16=False),
    CardSpec("A10", 24, 21.5, 600, 125, 31.2, 32, "NVIDIA A10"),
    CardSpec("A10G", 24, 21.5, 600, 70, 35, 32, "NVIDIA A10G"),
    CardSpec("A40", 48, 44, 696, 149.7, 37.4, 32, "NVIDIA A40"),
    CardSpec("A100-80GB", 80, 78, 2039, 312, 19.5, 300, "NVIDIA A100-SXM4-80GB"),
    CardSpec("A100-40GB", 40, 38.5, 1555, 312, 19.5, 300, "NVIDIA A100-SXM4-40GB"),
    CardSpec("A100-80GB-PCIe", 80, 78, 1935, 312, 19.5, 32, "NVIDIA A100 80GB PCIe"),
    CardSpec("A100-40GB-PCIe", 40, 38.5, 1555, 312, 19.5, 32, "NVIDIA A100-PCIE-40GB"),
    CardSpec("L4", 24, 21.5, 300, 121, 30.3, 32, "NVIDIA L4"),
    CardSpec("L40", 48, 44, 864, 181, 90.5, 32, "NVIDIA L40"),
    CardSpec("L40S", 48, 44, 864, 362, 91.6, 32, "NVIDIA L40S"),
    CardSpec("H20", 96, 94, 4000, 148, 44, 450, "NVIDIA H20"),
    CardSpec("H100-SXM", 80, 78, 3350, 989, 67, 450, "NVIDIA H100 80GB HBM3"),
    CardSpec("H100-PCIe", 80, 78, 2000, 756, 51, 64, "NVIDIA H100 PCIe"),
    CardSpec("H100-NVL", 94, 92, 3900, 835, 60, 64, "NVIDIA H100 NVL"),
    CardSpec("H200-SXM", 141, 138, 4800, 989, 67, 450, "NVIDIA H200"),
    CardSpec("H200-NVL", 141, 138, 4800, 835, 60, 64, "NVIDIA H200 NVL"),
    CardSpec("H800", 80, 78, 3350, 989, 67, 200, "NVIDIA H800"),
    CardSpec("B200", 180, 177, 8000, 2250, 75, 900, "NVIDIA B200"),
    CardSpec("RTX-3090", 24, 23, 936, 71, 35.6, 32, "NVIDIA GeForce RTX 3090"),
    CardSpec("RTX-4090", 24, 23, 1008, 165.2, 82.6, 32, "NVIDIA GeForce RTX 4090"),
    CardSpec("RTX-5090", 32, 30.5, 1792, 209.5, 104.8, 64, "NVIDIA GeForce RTX 5090"),
    CardSpec("RTX-A6000", 48, 46.5, 768, 154.8, 38.7, 32, "NVIDIA RTX A6000"),
    CardSpec("RTX-6000-Ada", 48, 46.5, 960, 364, 91.1, 32, "NVIDIA RTX 6000 Ada Generation"),
    CardSpec(
        "RTX-PRO-6000",
        96,
        94,
        1792,
        503.8,
        125,
        64,
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
    ),
)


def find_card(name: str) -> CardSpec:
    """Returns the card that a user means. Case, punctuation and brands do not matter."""
    for card in CARDS:
        if _simplify(name) in map(_simplify, _list_names(card)):
            return card
    known = ", ".join(card.name for card in CARDS)
    raise InputError(f"The card {name!r} is not known. These are: {known}.")


def identify_card(device_name: str) -> CardSpec | None:
    """The whole name must match, since a laptop's chip or a MIG slice has other rates."""
    return next((card for card in CARDS if card.device_name == device_name), None)


def _list_names(card: CardSpec) -> Iterator[str]:
    """Yields the card's model with any of its variant, form and memory, in any order."""
    yield card.device_name
    # Several generations have a card named 6000, so a whole RTX name is the model.
    model, *variant = [card.name] if card.name.startswith("RTX") else card.name.split("-")
    form = "SXM" if card.link_gb_per_s > FASTEST_PCIE_GB_PER_S else "PCIe"
    details = {*variant, form, f"{card.memory_gb}GB"}
    for count in range(len(details) + 1):
        for chosen in itertools.permutations(details, count):
            yield "-".join([model, *chosen])


def _simplify(name: str) -> str:
    """Also drops the generations of SXM and HBM, and the B of GB."""
    ignored = r"nvidia|geforce|tesla|rtx|(?<=sxm)[4-6](?!0)|hbm\de?|(?<=g)b|[\W_]"
    return re.sub(ignored, "", name.lower())
