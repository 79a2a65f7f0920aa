"""A virtual machine, in a network namespace that holds nothing but the test's own servers."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from rig import ROOT, run, vm_disk, vm_mirrors
from rig.network import namespace
from rig.ssh import new_key

_LOGIN, _NO_LOGIN = 22, 23
_PATIENCE = 1800  # seconds, as an emulated CPU may be a hundred times slower than the real one
_FILES = {
    "etc/fstab": "/dev/vda / ext4 defaults 0 1\n",
    "etc/hostname": "guest\n",
    "etc/resolv.conf": "",
    "etc/sudoers.d/ann": "ann ALL=(ALL) NOPASSWD: ALL\n",
    "etc/systemd/network/wired.network": "[Match]\nName=en*\n[Network]\nAddress=10.0.2.15/24\n"
    "Gateway=10.0.2.2\n",
    # Without PAM there is no session, so a test can look at a machine where nobody is logged in.
    "etc/systemd/system/no-login.service": "[Unit]\nAfter=ssh.service\n[Service]\n"
    f"ExecStart=/usr/sbin/sshd -D -p {_NO_LOGIN} -o UsePAM=no -o PidFile=none\n"
    "[Install]\nWantedBy=multi-user.target\n",
}


def why_not():
    tools = ("qemu-system-x86_64", "debootstrap", "mkfs.ext4", "gpg", "openssl", "ip", "ssh")
    if os.geteuid() or platform.machine() != "x86_64":
        return "A virtual machine needs root, on x86-64."
    missing = [tool for tool in tools if not shutil.which(tool)]
    return f"A virtual machine needs {', '.join(missing)}." if missing else None


def _accelerator():
    """/dev/kvm may be there on a CPU that has no virtualisation of its own."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if flags & {"vmx", "svm"} and os.access("/dev/kvm", os.W_OK):
        return ["-accel", "kvm", "-cpu", "host", "-smp", "2"]
    return ["-accel", "tcg", "-cpu", "max,la57=off"]


class Machine:
    """`ann` may use sudo, and has this checkout in her home."""

    def __init__(self, folder, network):
        self._folder, self._network = folder, network
        self._key, self._disk = folder / "key", folder / "disk"
        self.console = folder / "console.log"

    def install(self, files):
        root = self._folder / "root"
        run("cp", "-a", vm_disk.system() / "root", root)
        left_out = shutil.ignore_patterns(".*", "__pycache__", "source")
        shutil.copytree(ROOT, root / "home/ann/checkout", ignore=left_out)
        key = Path(f"{new_key(self._key)}.pub").read_text()
        keys = {f"{home}/.ssh/authorized_keys": key for home in ("root", "home/ann")}
        for name, content in {**_FILES, **keys, **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        run("chroot", root, "chown", "-R", "ann:", "/home/ann")
        run("chroot", root, "systemctl", "enable", "systemd-networkd", "no-login")
        run("mkfs.ext4", "-q", "-d", root, self._disk, "8G")
        shutil.rmtree(root)

    def power_on(self):
        (kernel,), (initrd,) = map((vm_disk.system() / "root/boot").glob, ("vmlinuz-*", "initrd*"))
        forwarded = "".join(f",hostfwd=tcp:127.0.0.1:{p}-:{p}" for p in (_LOGIN, _NO_LOGIN))
        options = {
            "-m": "3072",
            "-display": "none",
            "-kernel": kernel,
            "-initrd": initrd,
            # With the same addresses in each process, QEMU need not translate its code again.
            "-append": "root=/dev/vda console=ttyS0 quiet mitigations=off norandmaps "
            "systemd.journald.forward_to_console",
            "-drive": f"file={self._disk},format=raw,if=virtio",
            "-nic": f"user,model=virtio-net-pci,ipv6=off{forwarded}",
            "-chardev": f"file,id=console,path={self.console},append=on",
            "-serial": "chardev:console",
        }
        words = [word for pair in options.items() for word in pair]
        qemu = ["qemu-system-x86_64", "-nodefaults", *_accelerator(), *words]
        self._qemu = subprocess.Popen([*self._network.inside, *qemu], stdin=subprocess.DEVNULL)
        self.wait_until("true")

    def cut_power(self):
        """Whatever the guest had not written to its disk is lost."""
        self._qemu.kill()
        self._qemu.wait()

    def reboot(self):
        boot = "/proc/sys/kernel/random/boot_id"
        before = self.look(f"cat {boot}").strip()
        self._start("systemctl reboot", "root", _NO_LOGIN).communicate()
        self.wait_until(f"grep -qv {before} {boot}")

    def start(self, script):
        """In a login of ann's, in her checkout."""
        return self._start(f"cd checkout\n{script}", "ann", _LOGIN)

    def __call__(self, script, code=0):
        out, self.said = _finish(self.start(script), script, code)
        return out

    def json(self, arguments, code=0):
        return json.loads(self(f"./llamadeploy {arguments} --json", code))

    def look(self, script):
        """As root, with no login."""
        return _finish(self._start(script, "root", _NO_LOGIN), script, 0)[0]

    def wait_until(self, script):
        """The guest does the polling, since each connection costs it seconds."""
        deadline = time.monotonic() + _PATIENCE
        while True:
            asked = self._start(f"until {script}; do sleep 2; done", "root", _NO_LOGIN)
            said = asked.communicate(timeout=_PATIENCE)
            if asked.returncode == 0:
                return
            assert self._qemu.poll() is None and time.monotonic() < deadline, f"{script}\n{said}"
            time.sleep(5)

    def _start(self, script, user, port):
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": 30,
            "IdentityAgent": "none",
            "IdentityFile": self._key,
            "KexAlgorithms": "curve25519-sha256",
            "LogLevel": "error",
            "ServerAliveInterval": 15,
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
        }
        ssh = ["ssh", "-F", "none", *(f"-o{name}={value}" for name, value in options.items())]
        where = [f"-p{port}", f"{user}@127.0.0.1"]
        return subprocess.Popen(
            [*self._network.inside, *ssh, *where, shlex.join(["sh", "-ec", script])],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


def _finish(process, script, code):
    out, err = process.communicate(timeout=_PATIENCE)
    assert process.returncode == code, f"{script}\n{out}\n{err}"
    return out, err


@contextmanager
def machine(folder):
    with namespace("vm") as network, vm_mirrors.serving(network, folder / "mirrors") as files:
        made = Machine(folder, network)
        made.install(files)
        try:
            made.power_on()
            yield made
        finally:
            made.cut_power()
            (folder / "disk").unlink()
            print(made.console.read_text(errors="replace")[-10_000:])  # shown if the test failed
