"""From a server's paths, links and repositories to a profile's sources."""

import re

from llamadeploy.profile import catalog
from llamadeploy.profile.imports.imported import CAUSE, Given, Imported
from llamadeploy.profile.imports.invocation import Invocation
from llamadeploy.profile.imports.mounts import Mounts
from llamadeploy.support import yamlfile

_REPO = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*(@\w+)?)(:(?P<tag>[\w.-]+))?")
_COMMIT = re.compile(r"[0-9a-fA-F]{7,40}")  # no quant's name is such a run of hex digits
_USUAL_QUANT = "Q4_K_M"  # what llama.cpp takes when none is named


def give(invocation: Invocation, key: str, repo_setting: str) -> bool:
    """Set a key from its path or its repository, and say whether a repository was named."""
    out, settings, mounts = invocation.out, invocation.settings, invocation.mounts
    path, repo = settings.pop(key, None), settings.pop(repo_setting, None)
    file = settings.pop(f"{repo_setting}_file", None)
    if repo and path and key == "draft.model" and path.value[0] != "/":  # a file of that repo
        file, path = path, None
    if repo:
        out.give(key, _from_repo(repo, file, mounts, out), repo)
        if path:
            out.warn(path, f"Left out, as the file comes from {repo.place}.")
    elif path:
        out.give(key, from_path(path, mounts, out), path)
    if file and not repo:
        out.warn(file, "Left out, as no repository is named.")
    return bool(repo)


def from_path(given: Given, mounts: Mounts, out: Imported) -> str:
    return _link(given) or str(mounts.on_host(given, out))


def _from_repo(given: Given, file: Given | None, mounts: Mounts, out: Imported) -> str:
    """The source for `owner/repo:TAG`, where the tag is a quant or a commit."""
    text = given.value
    if link := _link(given):
        return link
    if text.startswith(("/", ".", "~")) or text.lower().endswith(".gguf"):
        out.note(given, "This is a path and not a repository, so it is read as a local file.")
        return from_path(given, mounts, out)
    match = _REPO.fullmatch(text)
    if not match:
        fix = "Write owner/repo:Q4_K_M, owner/repo:COMMIT, a huggingface.co link or a .gguf path."
        raise given.refuse(f"{text!r:.80} is not a repository", fix)
    repo, tag = match["repo"], match["tag"] or ""
    if _COMMIT.fullmatch(tag):
        repo, tag = f"{repo}@{tag.lower()}", ""
    if file:
        return f"hf://{repo}/{file.value}"
    if tag not in ("", "latest", "main"):
        return f"hf://{repo}:{tag}"
    if "@" in repo and (pinned := _builtin_file(repo)):
        out.note(given, f"The commit names no file, so this is its {_USUAL_QUANT}: {pinned}")
        return pinned
    out.note(
        given,
        f"This names no file. If there are several, write {repo}:{_USUAL_QUANT} for the one that "
        "llama.cpp prefers.",
    )
    return f"hf://{repo}"


def _link(given: Given) -> str | None:
    text = re.sub(r"(?<=://)[^/]*@|[?&]token=[^&]*", "", given.value)  # no login is kept
    if re.match(r"(huggingface|hf)\.co/", text):
        return f"https://{text}"
    return text if "://" in text else None


def _builtin_file(repo_at_commit: str) -> str | None:
    """The file that a built-in profile takes from a commit that the shell deployment pins."""
    for path in sorted(catalog.builtin_dir().glob("*.yaml")):
        model = str(yamlfile.read(path, CAUSE).values.get("model"))
        if model.startswith(f"hf://{repo_at_commit}") and _USUAL_QUANT in model:
            return model
    return None
