"""`bundle load`, which checks it all before it puts anything in place, and `bundle remove`."""

import os
import stat
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from llamadeploy.artifacts import loaded_bundles
from llamadeploy.artifacts.bundle import archive, profiles, target
from llamadeploy.artifacts.bundle.changes import LoadChanges
from llamadeploy.artifacts.bundle.disk_space import require_space
from llamadeploy.artifacts.bundle.entries import CERTIFICATE
from llamadeploy.artifacts.bundle.install import (
    CheckedBundle,
    caddy_marker,
    find_loaded_image,
    install,
    place_of,
    source_of,
)
from llamadeploy.artifacts.bundle.manifest import (
    CADDY,
    IMAGE,
    File,
    ImageFacts,
    Manifest,
    Part,
    damaged,
    require_name,
)
from llamadeploy.errors import InvalidInput, suggest
from llamadeploy.host.detect import detect
from llamadeploy.host.docker_engine import Engine
from llamadeploy.host.facts import Host
from llamadeploy.report import SILENT, Reporter
from llamadeploy.settings import Settings
from llamadeploy.support import paths
from llamadeploy.weights import cache_index


@dataclass(frozen=True)
class LoadOptions:
    name: str | None = None
    with_image: bool = True
    force: bool = False  # though it is for another target
    dry_run: bool = False


@dataclass(frozen=True)
class Installed:
    name: str
    target: str
    fits: bool
    profile: Path  # or the file of deployments
    image: str | None
    sources: dict[str, str]  # by the part's folder
    written: int  # bytes that were not here yet
    deployments: tuple[str, ...] = ()
    needs: tuple[Path, ...] = ()  # certificates and their keys, which the user must bring


def load(
    stream: IO[bytes],
    settings: Settings,
    options: LoadOptions,
    reporter: Reporter = SILENT,
    host: Host | None = None,
) -> Installed:
    """Check a bundle and install it. A dry run checks every byte too, and needs no engine."""
    host, engine = host or detect(), Engine()
    reader = archive.Reader(stream)
    manifest = reader.manifest
    _require_length(stream, manifest)
    name = require_name(options.name or manifest.name)
    facts = manifest.image if options.with_image else None
    sources = {p.folder: source_of(p) for p in manifest.parts if p.folder != IMAGE}
    by_path = {p.path(): sources[p.folder] for p in manifest.parts if p.folder != IMAGE}
    tag, deployments = facts.tag if facts else None, tuple(manifest.deployments)
    text, path = profiles.text(manifest, by_path, tag), profiles.path(name, deployments)
    fits = target.fits(manifest, host, reporter, force=options.force)
    problem = engine.problem() if facts else None
    if problem and not options.dry_run:
        problem.fix = problem.fix.replace("--runtime native", "--no-image")
        raise problem
    with ExitStack() as stack:
        changes = LoadChanges()
        if not options.dry_run:
            changes.make_folder(paths.state_dir())
            stack.enter_context(loaded_bundles.locked())
            stack.callback(changes.undo)
        profiles.require_free(name, deployments, settings.profile_dirs)
        needs_image = bool(facts and (problem or not find_loaded_image(facts, engine)))
        own_arch = target.runs_programs_of(manifest, host)
        wanted = _missing(manifest, needs_image=needs_image, needs_caddy=own_arch)
        _require_space(wanted, facts if needs_image and not problem else None, engine)
        drafts = _receive(reader, {} if options.dry_run else wanted, changes, reporter)
        if not options.dry_run:
            install(CheckedBundle(manifest, name, text, facts, drafts), engine, changes, reporter)
    if not deployments and profiles.hides_builtin(name):
        reporter.step(f"`{name}` is now the bundle's profile, in place of the built-in one")
    if not deployments and facts:  # an entry's own image wins over this machine's settings
        _warn_of_settings(settings, reporter)
    written, needs = sum(f.size for f in wanted.values()), _certificates(manifest, path.parent)
    return Installed(name, manifest.target, fits, path, tag, sources, written, deployments, needs)


def remove(name: str, reporter: Reporter = SILENT, *, dry_run: bool = False) -> None:
    """Forget a loaded bundle, so that `prune` may free what it brought."""
    with loaded_bundles.locked():
        loaded = loaded_bundles.read()
        if not (bundle := loaded.bundles.pop(name, None)):
            fix = suggest(name, list(loaded.bundles), "`llamadeploy bundle list` lists them.")
            raise InvalidInput("invalid-usage", f"No bundle is loaded as `{name}`.", fix)
        profile = profiles.path(name, bundle.deployments)
        ours = profiles.is_untouched(profile)
        if profile.exists() and not ours:
            reporter.warn(f"{profile} has been edited, so it stays. `prune` may free its files.")
        if not dry_run:
            if ours:
                profile.unlink()
            if bundle.deployments:
                with suppress(OSError):  # it holds files of the user's
                    profile.parent.rmdir()
            loaded_bundles.write(loaded)


def _certificates(manifest: Manifest, folder: Path) -> tuple[Path, ...]:
    """Those that its entries name, and that are not beside the file yet."""
    named = [
        each.settings.get(key) for each in manifest.deployments.values() for key in CERTIFICATE
    ]
    return tuple(folder / name for name in named if name and not (folder / name).exists())


def _require_length(stream: IO[bytes], manifest: Manifest) -> None:
    """Refuse a file that is too short, without reading it to its end."""
    with suppress(OSError):  # a stream with no descriptor
        found = os.fstat(stream.fileno())
        if stat.S_ISREG(found.st_mode) and found.st_size < manifest.size:
            raise damaged(f"it is truncated, to {found.st_size:,} of over {manifest.size:,} bytes")


def _missing(manifest: Manifest, *, needs_image: bool, needs_caddy: bool) -> dict[Path, File]:
    def wanted(part: Part, file: File) -> bool:
        if part.folder == IMAGE:
            return needs_image
        if part.folder == CADDY:
            here = caddy_marker().exists() and place_of(part, file).exists()
            return needs_caddy and not here
        record = cache_index.hashed(place_of(part, file))
        return not (record and record.sha256 == file.sha256)

    return {place_of(*member): member[1] for member in manifest.members if wanted(*member)}


def _require_space(wanted: dict[Path, File], facts: ImageFacts | None, engine: Engine) -> None:
    needs = [(path, file.size) for path, file in wanted.items()]
    if facts:  # the engine copies the archive, and unpacks that
        needs.append((engine.image_folder, 2 * facts.size))
    require_space(needs, "Free some space; `llamadeploy prune` may help. HF_HOME moves Hub files.")


def _receive(
    reader: archive.Reader, wanted: dict[Path, File], changes: LoadChanges, reporter: Reporter
) -> dict[Path, Path]:
    """Check the whole archive. Returns a draft for each wanted path."""
    drafts: dict[Path, Path] = {}
    with reporter.transfer("Checking the bundle", reader.manifest.size) as advance:
        for part, file in reader.manifest.members:
            path = place_of(part, file)
            content = reader.content(part.path(file), file, advance)
            if path in wanted and path not in drafts:
                mode = 0o755 if part.folder == CADDY else 0o644
                drafts[path] = changes.draft(path, content, mode)
            else:
                for _ in content:
                    pass
    reader.finish()
    return drafts


def _warn_of_settings(settings: Settings, reporter: Reporter) -> None:
    chosen = [key for key in ("image", "server_bin", "llama_ref") if getattr(settings, key)]
    for key in chosen + (["runtime"] if settings.runtime == "native" else []):
        reporter.warn(f"This machine's `{key}` setting overrides the bundle's image. Unset it.")
