"""The files of this machine that reach a pod, as text in its ConfigMap."""

from contextlib import suppress
from pathlib import Path

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.file_keys import NamedFile
from llamadeploy.profile.schema import Profile

_MOST_BYTES = 900_000  # a ConfigMap holds 1 MiB
_USE_AN_IMAGE = (
    "Build it into an image of your own, name that in the profile's `image`, and give the path "
    "inside the image in `extra_args`."
)


def read(profile: Profile) -> dict[Path, str]:
    """The text of each file that the server reads, other than the weights. Any other is refused."""
    texts, room = {}, _MOST_BYTES
    for file in profile.other_files():
        if file.key[0] != "probes":  # whose images are sent from here
            texts[file.path] = _text(file, room)
            room -= file.path.stat().st_size
    return texts


def _text(file: NamedFile, room: int) -> str:
    problem = "is not UTF-8 text of under 900 kB, counting the profile's other files"
    if file.is_folder or file.is_adapter:
        problem = "is a folder" if file.is_folder else "is a LoRA adapter"
    elif file.flag == "--mcp-servers-config":
        problem = "may hold secrets, which a ConfigMap would show"
    elif file.path.stat().st_size <= room:
        with suppress(UnicodeDecodeError):
            if not (text := file.path.read_bytes().decode()).startswith("GGUF"):
                return text
    message = f"{file.named_by}: {file.path} can't be carried to a pod, as it {problem}."
    raise InvalidInput("invalid-profile", message, _USE_AN_IMAGE)
