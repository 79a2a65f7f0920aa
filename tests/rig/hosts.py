"""Machines that we don't have, described by the files and the NVML answers that they would give."""

from llamadeploy.host.detect import detect
from llamadeploy.host.facts import Gpu
from llamadeploy.host.nvml import NvmlReading

CARD = {
    "sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de\n",
    "sys/bus/pci/devices/0000:01:00.0/class": "0x030000\n",
}
LOADED = {**CARD, "proc/driver/nvidia/version": "NVRM", "dev/nvidiactl": "", "dev/nvidia0": ""}
LXC = {"run/systemd/container": "lxc\n", "proc/self/uid_map": "0 100000 65536\n"}
WSL2 = {
    "proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2\n",
    "dev/dxg": "",
    "usr/lib/wsl/lib/libcuda.so.1": "",
}
NO_NVML = NvmlReading(error="NVML Shared Library Not Found")


def cards(driver, *specs):
    gpus = (Gpu(n, name, arch, mib, f"GPU-{n:08x}") for n, (name, arch, mib) in enumerate(specs))
    return NvmlReading(tuple(gpus), driver)


def kernel(*modules, built_in=(), release="5.15.148"):
    folder = f"lib/modules/{release}"
    return {
        "proc/sys/kernel/osrelease": f"{release}\n",
        f"{folder}/modules.dep": "".join(f"kernel/net/{name}.ko.zst:\n" for name in modules),
        f"{folder}/modules.builtin": "".join(f"kernel/net/{name}.ko\n" for name in built_in),
    }


def jetson(release, revision, model, chip):
    return {
        **kernel("iptable_nat", "nf_tables", *(["iptable_raw"] if release >= 38 else [])),
        "etc/nv_tegra_release": f"# R{release} (release), REVISION: {revision}, GCID: 41062509\n#",
        "proc/device-tree/model": f"{model}\0",
        "proc/device-tree/compatible": f"nvidia,p3768\0nvidia,{chip}\0",
        "dev/nvmap": "",
    }


A2000 = ("NVIDIA RTX A2000", 86, 6138)
H100 = ("NVIDIA H100 80GB HBM3", 90, 81559)
RTX_5090 = ("NVIDIA GeForce RTX 5090", 120, 32607)
ORIN = "NVIDIA Jetson Orin Nano Engineering Reference Developer Kit Super"

HOSTS = {
    "no gpu": ({}, NO_NVML, "x86_64"),
    "a2000 on 535": (LOADED, cards("535.247.01", A2000), "x86_64"),
    "a2000 on 550": (LOADED, cards("550.163.01", A2000), "x86_64"),
    "a2000 on 580": (LOADED, cards("580.95.05", A2000), "x86_64"),
    "a2000 on 470": (LOADED, cards("470.256.02", A2000), "x86_64"),
    "p40 on 580": (LOADED, cards("580.95.05", ("Tesla P40", 61, 24576)), "x86_64"),
    "5090": (LOADED, cards("575.64", RTX_5090), "x86_64"),
    "mixed": (LOADED, cards("580.95.05", A2000, RTX_5090), "x86_64"),
    "8 h100": ({**LOADED, "dev/nvidia-nvswitch0": ""}, cards("550.163.01", *[H100] * 8), "x86_64"),
    "gh200": (LOADED, cards("570.86", ("NVIDIA GH200 480GB", 90, 97871)), "aarch64"),
    "wsl2": (WSL2, cards("572.16", ("NVIDIA GeForce RTX 4070", 89, 12282)), "x86_64"),
    "lxc": ({**LOADED, **LXC}, cards("550.163.01", A2000), "x86_64"),
    "spark": (LOADED, cards("580.95.05", ("NVIDIA GB10", 121, 0)), "aarch64"),
    "xavier": (jetson(35, "5.0", "Jetson Xavier NX", "tegra194"), NO_NVML, "aarch64"),
    "orin on jetpack 5": (jetson(35, "4.1", ORIN, "tegra234"), NO_NVML, "aarch64"),
    "orin on jetpack 6.0": (
        jetson(36, "3.0", ORIN, "tegra234"),
        NvmlReading(error="Not Supported"),
        "aarch64",
    ),
    "orin on jetpack 6": (
        jetson(36, "4.4", ORIN, "tegra234"),
        cards("540.4.0", ("Orin (nvgpu)", 87, 0)),
        "aarch64",
    ),
    "orin on jetpack 7": (
        jetson(39, "2.1", ORIN, "tegra234"),
        cards("595.78", ("Orin (nvgpu)", 87, 0)),
        "aarch64",
    ),
    "thor": (
        jetson(38, "2.0", "NVIDIA Jetson AGX Thor Developer Kit", "tegra264"),
        cards("580.00", ("NVIDIA Thor", 110, 0)),
        "aarch64",
    ),
}


def engine(version, system="Ubuntu 22.04.5 LTS", release="5.15.148", **more):
    return {"ServerVersion": version, "OperatingSystem": system, "KernelVersion": release, **more}


# As `docker info` gives them.
ENGINES = {
    "27": engine("27.5.1"),
    "28": engine("28.2.2", FirewallBackend={"Driver": "iptables"}, Warnings=None),
    "28, opted out": engine("28.2.2", Warnings=["WARNING: DOCKER_INSECURE_NO_IPTABLES_RAW is set"]),
    "28, rootless": engine("28.0.1", SecurityOptions=["name=rootless"]),
    "29 with nftables": engine("29.1.3", FirewallBackend={"Driver": "nftables"}),
    "snap": engine("28.4.0", "Ubuntu Core 24"),
    "desktop on linux": engine("28.5.1", "Docker Desktop", "6.10.14-linuxkit"),
    "desktop on wsl2": engine("28.5.1", "Docker Desktop", "6.6.87.2-microsoft-standard-WSL2"),
}


def lay_out(root, files):
    memory = {"proc/meminfo": "MemTotal: 7802880 kB\nMemAvailable: 6400000 kB\n"}
    for name, content in {**memory, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def describe(root, files, reading, machine="x86_64"):
    return detect(lay_out(root, files), lambda: reading, machine)


def host(root, name):
    return describe(root / name, *HOSTS[name])
