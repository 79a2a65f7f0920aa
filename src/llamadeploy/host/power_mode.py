"""A Jetson's power modes, from nvpmodel's files. The program itself may want root."""

import re
from dataclasses import dataclass
from pathlib import Path

from llamadeploy.host.sysfs import read


@dataclass(frozen=True)
class PowerMode:
    id: int  # for `nvpmodel -m`; the same number means another mode on another board
    name: str

    @property
    def watts(self) -> int | None:
        """Its budget. MAXN has none."""
        found = re.search(r"(\d{1,4})W", self.name)
        return int(found[1]) if found else None


def power_modes(root: Path) -> tuple[PowerMode | None, list[PowerMode]]:
    """The mode that is set, and all that the board has."""
    entry = r"(?m)^<\s*POWER_MODEL\s+ID=(\d{1,4})\s+NAME=([^\s>]+)"
    listed = re.findall(entry, read(root / "etc/nvpmodel.conf"))
    modes = [PowerMode(int(number), name) for number, name in listed]
    status = re.search(r"pmode:(\d{1,9})", read(root / "var/lib/nvpmodel/status"))
    return next((mode for mode in modes if status and mode.id == int(status[1])), None), modes
