"""What a container adds to a launch: its image and its published ports."""

import re
from dataclasses import dataclass, field

from llamadeploy.profile.imports.imported import Given
from llamadeploy.profile.imports.invocation import Invocation

# Images whose place llamadeploy's own choice takes: theirs may lack code for this GPU.
_STOCK = re.compile(
    r"ghcr\.io/((ggml-org|ggerganov)/llama\.cpp|noxgle/llama-server|mostlygeek/llama-swap)"
    r"(:(?P<tag>[\w.-]+))?(@sha256:\w+)?"
)
_PUBLISH = re.compile(r"(?:(?:(?P<bind>.+):)?(?P<port>[\d-]*):)?(?P<inside>[\d-]+)(?:/tcp)?")


@dataclass
class Container:
    image: Given | None = None
    base: Given | None = None  # what its Dockerfile starts from
    can_serve: bool = False  # whether llamadeploy would find the server in the image
    entry_point: list[Given] = field(default_factory=list)
    own_entry_point: bool = False  # the image's, which we take to be the server
    published: list[Given] = field(default_factory=list)
    host_network: bool = False

    @property
    def origin(self) -> str:
        return given.text if (given := self.base or self.image) else ""

    def read_image(self, invocation: Invocation) -> None:
        out, stock = invocation.out, _STOCK.fullmatch(self.origin)
        given = (self.image or self.base or out.whole).named("the image")
        if self.image and self.can_serve and not _STOCK.fullmatch(given.value):
            invocation.set("image", given)
            out.note(given, "Kept. Without `image`, llamadeploy gets one that suits the GPU.")
        elif stock:
            if build := re.search(r"\bb\d+\b", stock["tag"] or ""):
                invocation.set("llama_ref", Given(build[0], given.place))
            same = f" with llama.cpp {build[0]}" if build else ""
            out.note(given, f"{stock[0]} is left out. llamadeploy gets an image{same} for the GPU.")
        else:
            fix = "For a fork, give `up` --image or --server-bin."
            out.warn(given, f"Left out, so llamadeploy's own llama-server runs. {fix}")
        if self.own_entry_point and not stock:
            out.warn(given, "Flags that the image itself adds are not seen. --running reads them.")

    def publish(self, invocation: Invocation) -> None:
        """Put the published address in place of the server's own, once its flags are read."""
        out, settings = invocation.out, invocation.settings
        if self.host_network:
            if _STOCK.fullmatch(self.origin) and ":server" in self.origin:
                whole = Given("0.0.0.0", f"{out.place(())}: the image's LLAMA_ARG_HOST")
                settings.setdefault("bind", whole)
            for given in self.published:
                out.note(given, "Left out, as Docker ignores it on the host's network.")
            return
        settings.pop("bind", None)
        port = settings.pop("port")
        for given in self.published:
            match = _PUBLISH.fullmatch(given.value)
            if match and match["port"] and match["inside"] == port.value and "port" not in settings:
                settings["port"] = given.but(match["port"])
                settings["bind"] = given.but((match["bind"] or "0.0.0.0").strip("[]"))
            else:
                out.warn(given, f"{given.text} is left out: one fixed port leads to {port.text}.")
        if "port" not in settings:
            settings["port"] = port
            out.warn(port, "The server's port was not published, so only this machine is served.")
