"""From a profile to the Spec of a rollout, with the running pods left untouched."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from llamadeploy.deploy.kubernetes import config_files, downloads, nodes
from llamadeploy.deploy.kubernetes.deployment import ClusterDeployment
from llamadeploy.deploy.kubernetes.options import ResolvedOptions, resolve
from llamadeploy.deploy.kubernetes.state import ImageCheck, Spec
from llamadeploy.deploy.options import say_if_address_stays
from llamadeploy.errors import Failure
from llamadeploy.image import choose
from llamadeploy.image.targets import Target
from llamadeploy.image.version import build_number, ref_in
from llamadeploy.plan import attention, chat_template, cors, dialect, kubernetes
from llamadeploy.plan.auto.choose import choose_unseen
from llamadeploy.plan.kubernetes import ManifestValues
from llamadeploy.plan.make import Site, make_plan, wants_mlock
from llamadeploy.plan.plan import Device, Endpoint, Plan, Server
from llamadeploy.profile.audit import require_files
from llamadeploy.profile.gpu_count import gpus_named
from llamadeploy.profile.loader import Loaded
from llamadeploy.profile.schema import Profile
from llamadeploy.report import SILENT, Reporter, human_size
from llamadeploy.settings import DEFAULT_LLAMA_REF, DEFAULT_PORT, Settings
from llamadeploy.weights import store

_STOP_SECONDS = 10  # beyond the requests' own time: for the Service to let go, and for SIGTERM


@dataclass(frozen=True)
class PreparedSpec:
    """A Spec that lacks only its flags, which depend on what its image knows."""

    spell: Callable[[dialect.Dialect], Plan]
    fleet: ManifestValues
    resolved: ResolvedOptions

    @property
    def sketch(self) -> Plan:
        return self.spell(dialect.ANY)

    def finish(self, trial: ImageCheck | None, owner: str | None) -> Spec:
        """Spell the flags as the image does, or else as `llama_ref` or its tag's build would."""
        image = self.sketch.server.location
        ref = self.resolved.choices.llama_ref or ref_in(image) or DEFAULT_LLAMA_REF
        plan = self.spell(dialect.Dialect(image, trial.flags) if trial else dialect.for_ref(ref))
        attention.require_kernels_of(build_number(ref_in(image) or ""), plan)
        return Spec(
            plan=plan,
            fleet=self.fleet,
            manifests=kubernetes.manifests(plan, self.fleet, owner),
            options=self.resolved.options,
            cluster_options=self.resolved.cluster_options,
            registry=self.resolved.registry,
            trial=trial,
        )


def export(
    loaded: Loaded, settings: Settings, reporter: Reporter = SILENT, *, pin: bool = False
) -> Spec:
    """Make the Spec for `render`, with no cluster. `pin` asks the Hub for the files' hashes."""
    cluster = ClusterDeployment(settings)
    last = None if settings.target else cluster.last_spec(switch=False)
    found = prepare(loaded, cluster, last, reporter, switch=False, live=False, ask_hub=pin)
    same_image = last and last.plan.server == found.sketch.server
    return found.finish(last.trial if last and same_image else None, None)


def prepare(
    loaded: Loaded,
    cluster: ClusterDeployment,
    last: Spec | None,
    reporter: Reporter,
    *,
    switch: bool,
    live: bool = True,
    ask_hub: bool = True,
) -> PreparedSpec:
    """Decide all but the flags' spelling. Unless `live`, the cluster is asked nothing."""
    loaded = downloads.settle(loaded, reporter, ask_hub=ask_hub)
    profile, settings = loaded.profile, cluster.settings
    resolved = resolve(settings, profile, last, switch=switch)
    choices, wanted = resolved.choices, resolved.cluster
    require_files(profile)
    texts = config_files.read(profile)
    located = downloads.locate(loaded, reporter, ask_hub=ask_hub)
    node_labels = dict(label.split("=") for label in wanted.node_labels or ())
    gpu_nodes = nodes.gpu_nodes(cluster.kubectl, node_labels) if live else None
    # A `target` that is taken out of a file must not live on as the last one.
    withdrawn = settings.declared and last and last.options.target
    target = nodes.choose_target(
        resolved, profile, None if withdrawn else last, gpu_nodes, reporter
    )
    driver = nodes.oldest_driver(target, gpu_nodes)
    image = _image(resolved, target, driver, reporter, live=live)
    key_file = None if choices.auth is False else cluster.key_file
    endpoint = Endpoint(bind="0.0.0.0", port=choices.port or DEFAULT_PORT, key_file=key_file)
    site = Site(
        name=settings.name,
        server=Server(runtime="docker", location=image),  # a pod sees what a container does
        device=_device(target, wanted.gpu_count or gpus_named(profile), settings.gpu_groups),
        endpoint=endpoint,
        slots_dir=cluster.slots_dir,
        may_lock_memory=False,
        limit_origins=cors.needs_limit(endpoint, last.plan if last else None),
    )
    if switch and last:
        say_if_address_stays(profile, settings, site.endpoint, reporter)

    headers, for_agents = {}, profile.purpose == "agent"
    with suppress(Failure):  # the pods may reach what this machine can't
        headers = store.headers(located) if ask_hub and (profile.auto or for_agents) else {}
    choice, weights = choose_unseen(loaded, site.device, headers), [each.weight for each in located]
    template = profile.chat_template_file
    if mended := chat_template.mend_for(profile, choice.request.header):
        reporter.warn(str(mended))
        template = Path("mended.jinja")  # a name for the plan; pods get the text
        texts[template] = mended.text
    elif for_agents and not (headers or template):
        reporter.warn("The model's header was not read, so its chat template is left as it is.")

    def spell(flags: dialect.Dialect) -> Plan:
        chosen = choice.profile_for(flags).model_copy(update={"chat_template_file": template})
        return make_plan(loaded.name, chosen, weights, site, flags)

    sketch = spell(dialect.ANY)
    fleet = ManifestValues(
        downloads=downloads.downloads(located, sketch),
        hub=downloads.hub_address(last.fleet.hub if last else None, reporter),
        namespace=cluster.kubectl.place.namespace if live else wanted.namespace,
        replicas=wanted.replicas or 1,
        overlap=not target.archs if choices.overlap is None else choices.overlap,
        archs=target.archs,
        cpu_arch=target.cpu_arch,
        node_labels=node_labels,
        runtime_class=wanted.runtime_class or ("nvidia" if target.jetpack else None),
        memory_limit=wanted.memory_limit,
        weights_claim=wanted.weights_claim,
        pull_secret=wanted.pull_secret,
        hf_secret=wanted.hf_secret,
        copied_token=_copied_token(cluster, last) if live and not wanted.hf_secret else None,
        chat_template=texts.get(template) if template else None,
        texts={Path(m.target).name: texts[m.source] for m in sketch.files if m.is_users},
        start_seconds=ceil(settings.start_timeout),
        probe_seconds=ceil(settings.probe_timeout),
        grace_seconds=ceil(settings.drain_timeout) + _STOP_SECONDS,
        restarts=last.fleet.restarts if last else 0,
    )
    _warn(profile, site, fleet, reporter)
    return PreparedSpec(spell, fleet, resolved)


def hub_token(cluster: ClusterDeployment) -> dict[str, str]:
    """HF_TOKEN, by the name of its Secret. A new token must not replace the old pods' one."""
    token = os.environ.get("HF_TOKEN", "").strip()
    return {f"{cluster.names.hub}-{kubernetes.digest(token)}": token} if token else {}


def _copied_token(cluster: ClusterDeployment, last: Spec | None) -> str | None:
    return next(iter(hub_token(cluster)), last.fleet.copied_token if last else None)


def _device(target: Target, count: int, groups: tuple[int, ...]) -> Device:
    if not target.archs:
        return Device()
    return Device(
        target=target.name,
        count=count,
        names=(target.name,) * count,
        jetson=bool(target.jetpack),
        groups=tuple(map(str, groups)) if target.jetpack else (),
    )


def _image(
    resolved: ResolvedOptions,
    target: Target,
    driver: int | None,
    reporter: Reporter,
    *,
    live: bool,
) -> str:
    ref = resolved.choices.llama_ref or DEFAULT_LLAMA_REF
    published = choose.published_images(
        target, resolved.choices.llama_ref, driver, resolved.registry
    )
    if image := resolved.choices.image or next(iter(published), None):
        return image
    message = f"No image for {target.name} and llama.cpp {ref} is known that nodes can pull."
    build = f"Run `llamadeploy build --target {target.name} --registry REPO --push`"
    fix = f"{build}, then pass that --registry here." if target.archs else "Pass --image."
    if live:
        raise Failure("image-not-found", message, fix)
    reporter.warn(f"{message} {fix}")
    return choose.tag_for(target, ref)


def _warn(profile: Profile, site: Site, fleet: ManifestValues, reporter: Reporter) -> None:
    if wants_mlock(profile):
        reporter.step("Leaving out mlock, which a restricted pod may not use")
    if profile.experts == "auto" and site.device.is_gpu:
        reporter.warn(
            "The cards' size is not known. Every expert is left on the CPU; "
            "`llamadeploy plan --vram SIZE` gives a number for --set experts=N."
        )
    if not site.endpoint.key_file:
        reporter.warn("With no key, any pod that can reach the Service can use it.")
    if not fleet.weights_claim:
        size = sum(file.size for file in fleet.downloads)
        what = human_size(size) if size else "the weights"
        reporter.step(f"Each new pod downloads {what}; --weights-claim keeps them between pods")
