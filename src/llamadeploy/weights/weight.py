"""A model, projector or draft as files on this machine."""

from pathlib import Path

from pydantic import BaseModel

from llamadeploy.weights.source import HubSource, Role, parse_source


class WeightFile(BaseModel, frozen=True):
    path: Path
    size: int = 0
    sha256: str | None = None  # for files from the Hub
    modified_ns: int | None = None  # for local ones, so that a replaced file makes a new plan


class Weight(BaseModel, frozen=True):
    role: Role
    source: str
    commit: str | None = None
    files: tuple[WeightFile, ...]  # the shards, or the one file

    @property
    def path(self) -> Path:
        return self.files[0].path

    @property
    def exact_source(self) -> str:
        """The source that can mean no other file, on any machine."""
        source, parts = parse_source(self.source), self.path.parts
        if not (isinstance(source, HubSource) and self.commit and self.commit in parts):
            return self.source
        name = "/".join(parts[parts.index(self.commit) + 1 :])  # as the Hub's cache lays it out
        return str(HubSource(source.repo, self.commit, name))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
