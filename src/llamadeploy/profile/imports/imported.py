"""What an import is made from, and what it comes to."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from llamadeploy.errors import InvalidInput
from llamadeploy.profile.schema import Profile
from llamadeploy.support import userfile, yamlfile
from llamadeploy.weights import ollama

CAUSE = "invalid-profile"
OR_RUNNING = (
    "`llamadeploy profiles import --running` reads the exact values from a server that is running."
)
_TRUTH = {
    **dict.fromkeys(("on", "true", "yes", "1", "enabled"), True),
    **dict.fromkeys(("off", "false", "no", "0", "disabled"), False),
}


@dataclass(frozen=True)
class Given:
    """A word or a value, and where it stood."""

    text: str
    place: str
    # Why it could not be expanded. That matters only if it is used: an API key is not.
    problem: str | None = None

    @property
    def value(self) -> str:
        if self.problem:
            raise self.refuse(self.problem, f"Write the value out. {OR_RUNNING}")
        if "\0" in self.text:
            raise self.refuse("it holds a NUL character", "Save it as UTF-8.")
        return self.text

    @property
    def truth(self) -> bool | None:
        return _TRUTH.get(self.value.lower())

    def require_truth(self) -> bool:
        if self.truth is None:
            raise self.refuse(f"{self.text!r:.80} should be on or off", "Correct it.")
        return self.truth

    def require_count(self) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", self.value):
            raise self.refuse(f"{self.text!r:.80} should be a whole number", "Correct it.")
        return int(self.text)

    def but(self, text: str) -> "Given":
        return Given(text, self.place, self.problem)

    def named(self, name: str) -> "Given":
        return Given(self.text, f"{self.place}: {name}", self.problem)

    def refuse(self, problem: str, fix: str) -> InvalidInput:
        return InvalidInput(CAUSE, f"{self.place}: {problem}.", fix)


class Remark(str):
    """A place and what is said of it. Several places may share the text."""

    text: str


@dataclass
class Imported(userfile.Document):
    """A profile's values. Warnings say what is left out or will differ; notes, how it was read."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def whole(self) -> Given:
        """The place of all that is imported, for what is said of no one line."""
        return Given("", self.place(()))

    def give(self, dotted: str, value: Any, origin: Given) -> None:
        key = tuple(dotted.split(".", 1))
        holder = self.values.setdefault(key[0], {}) if key[1:] else self.values
        holder[key[-1]] = value
        self.places[key] = origin.place
        self.places.setdefault(key[:1], origin.place)

    def note(self, about: Given, text: str) -> None:
        self.notes.append(f"{about.place}: {text}")

    def warn(self, about: Given, text: str) -> None:
        warning = Remark(f"{about.place}: {text}")
        warning.text = text
        self.warnings.append(warning)

    def validate(self) -> None:
        """Check the values, and turn each into the plain form that is printed and run."""
        # Ollama's name is kept, as its file changes with each pull and need not be here yet.
        held = {"model": m} if str(m := self.values.get("model")).startswith(ollama.SCHEME) else {}
        try:
            profile = Profile.model_validate(self.values | dict.fromkeys(held, "/"))
        except ValidationError as error:
            hint = "docs/moving.md says what each setting becomes."
            failure = userfile.explain(error, Profile, self, CAUSE, hint)
            if not error.errors()[0]["loc"]:  # keys that disagree: say where each came from
                keys = [k for k in re.findall(r"`(\w+)", failure.message) if (k,) in self.places]
                failure.evidence = tuple(f"`{k}` is from {self.places[k,]}" for k in keys)
            raise failure from error
        self.values = profile.model_dump(mode="json", exclude_unset=True) | held

    def as_yaml(self) -> str:
        remarks = [f"warning: {text}" for text in self.warnings] + self.notes
        return yamlfile.dump(self.values, remarks)
