"""Putting a Plan together from a profile and what was decided about the machine."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llamadeploy.plan import cors
from llamadeploy.plan.dialect import Dialect
from llamadeploy.plan.flags import write_flags
from llamadeploy.plan.memory.arguments import Arguments, threads_by_variable
from llamadeploy.plan.plan import Device, Endpoint, Expectations, Mount, Plan, Server
from llamadeploy.profile.file_keys import NamedFile
from llamadeploy.profile.schema import Profile
from llamadeploy.support.files import short_hash
from llamadeploy.weights.weight import Weight


@dataclass(frozen=True)
class Site:
    """Where a profile is to run."""

    name: str
    server: Server
    device: Device
    endpoint: Endpoint
    slots_dir: Path
    cores: int | None = None
    user: str | None = None
    may_lock_memory: bool = True
    folder: str = ""  # in a container, what keeps the files of a router's models apart
    limit_origins: bool = False  # to the server's own page, where the build can


def make_plan(
    name: str, profile: Profile, weights: Sequence[Weight], site: Site, dialect: Dialect
) -> Plan:
    profile = _adapted(profile, weights, site, dialect)
    weights = [weight for weight in weights if weight.role != "draft" or profile.draft]
    in_container = site.server.runtime == "docker"
    mounts = _mounts(profile, weights, site, in_container)
    targets = {key: group[0].target for key, group in mounts.items()}
    if in_container:
        profile = profile.with_paths(targets)
    env = dict(profile.env)
    if site.device.is_gpu and not in_container:
        # nvidia-smi's order, which is what --gpus means; CUDA's own is fastest first.
        env.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        if site.device.ids:
            env.setdefault("CUDA_VISIBLE_DEVICES", ",".join(site.device.ids))
    return Plan(
        name=site.name,
        profile=name,
        server=site.server,
        device=site.device,
        endpoint=site.endpoint,
        weights=tuple(weights),
        flags=write_flags(
            profile,
            dialect,
            files=targets,
            alias=",".join(profile.aliases) or name,
            device=site.device,
            cores=site.cores if threads_by_variable(profile) is None else None,
        ),
        env=env,
        files=tuple(mount for group in mounts.values() for mount in group),
        user=site.user if in_container else None,
        memlock=wants_mlock(profile),
        expectations=_expectations(profile, site.device),
    )


def wants_mlock(profile: Profile) -> bool:
    return "mlock" in (profile.load_mode or "") or "--mlock" in profile.extra_args


def _expectations(profile: Profile, device: Device) -> Expectations:
    tries_batch = profile.auto and profile.generates and device.is_gpu and profile.probes != ()
    return Expectations(
        probes=profile.probes,
        use=profile.purpose,
        embeddings=not profile.generates,
        pooled=profile.pooling != "none",
        min_tok_s=profile.min_tok_s,
        partial_offload=isinstance(profile.gpu_layers, int),
        ubatch=profile.ubatch if tries_batch and (profile.ubatch or 0) > Arguments.ubatch else None,
    )


def _adapted(profile: Profile, weights: Sequence[Weight], site: Site, dialect: Dialect) -> Profile:
    changes: dict[str, object] = {}
    if profile.draft and profile.draft.model and not any(w.role == "draft" for w in weights):
        changes["draft"] = None
    if site.limit_origins and dialect.knows(cors.FLAG) and not cors.chosen_by(profile):
        changes["cors_origins"] = (cors.OWN_PAGE,)
    if not site.may_lock_memory:
        unlocked = {"mlock": "none", "mmap+mlock": "mmap"}
        changes["load_mode"] = unlocked.get(profile.load_mode or "", profile.load_mode)
        changes["extra_args"] = tuple(arg for arg in profile.extra_args if arg != "--mlock")
    return profile.model_copy(update=changes)


def _mounts(
    profile: Profile, weights: Sequence[Weight], site: Site, in_container: bool
) -> dict[str, list[Mount]]:
    """A mount for each file, so that the server sees nothing else and no link can dangle."""
    mounts: dict[str, list[Mount]] = {
        weight.role: [
            Mount(
                source=file.path,
                target=f"{site.folder}/models/{weight.role}/{file.path.name}",
                kind="weights",
            )
            for file in weight.files
        ]
        for weight in weights
    }
    if template := profile.chat_template_file:
        target = f"{site.folder}/config/chat-template.jinja"
        mounts["chat_template_file"] = [Mount(source=template, target=target, kind="template")]
    for file in profile.other_files():
        if file.flag or file.is_adapter:
            mounts[file.label] = [_mount_of(file, site)]
    if profile.save_slots:
        mounts["slots"] = [Mount(source=site.slots_dir, target="/slots", kind="slots")]
    if in_container:
        return mounts
    return {
        key: [mount.model_copy(update={"target": str(mount.source)}) for mount in group]
        for key, group in mounts.items()
    }


def _mount_of(file: NamedFile, site: Site) -> Mount:
    """Mount it by a name that any list of flags, preset or ConfigMap can hold."""
    # Some flags are a whole router's, so its models must see one file at one path.
    unique = short_hash(bytes(file.path), 8) if site.folder else file.label
    name = re.sub(r"[^\w.-]", "_", file.path.name, flags=re.ASCII)[-100:]
    kind: Literal["file", "folder"] = "folder" if file.is_folder else "file"
    return Mount(source=file.path, target=f"/config/{unique}-{name}", kind=kind)
