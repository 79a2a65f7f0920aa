"""Whether the kernel can give iptables a `raw` table. Asking iptables itself would need root."""

import gzip
import re
from pathlib import Path

from llamadeploy.host.facts import Jetson
from llamadeploy.host.sysfs import read

# What holds the table for each of iptables' two back ends: the module, and its build option.
_LEGACY, _NFT = ("iptable_raw", "IP_NF_RAW"), ("nf_tables", "NF_TABLES")


def lacks_raw_table(root: Path, jetson: Jetson | None) -> bool:
    """False where it can't be told, as in an LXC, which does not see its host's modules."""
    if jetson and jetson.l4t and jetson.l4t < (38, 0):  # there Docker fails with nft's as well
        return not _may_have(root, *_LEGACY)
    program = (root / "usr/sbin/iptables").resolve().name
    needs = [_LEGACY] if "legacy" in program else [_NFT] if "nft" in program else [_LEGACY, _NFT]
    return not any(_may_have(root, *each) for each in needs)


def _may_have(root: Path, module: str, option: str) -> bool:
    if (root / "sys/module" / module).exists():
        return True
    folder = root / "lib/modules" / read(root / "proc/sys/kernel/osrelease")
    # The lists come first: they know of a module that was built after the kernel.
    if (folder / "modules.builtin").exists():
        return any(
            f"/{module}.ko" in read(folder / name) for name in ("modules.builtin", "modules.dep")
        )
    try:
        config = gzip.decompress((root / "proc/config.gz").read_bytes()).decode(errors="replace")
    except OSError:
        return True
    return bool(re.search(rf"(?m)^CONFIG_{option}=[ym]", config))
