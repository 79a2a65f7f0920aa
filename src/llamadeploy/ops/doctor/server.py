"""The llama.cpp that serves, or that `up` would take."""

from llamadeploy.image import advisories
from llamadeploy.ops.doctor.check import Check, passed, skipped, warned

_NAME = "llama.cpp"


def security(build: int | None) -> Check:
    if not build:
        return skipped(_NAME, "none is here yet, or it does not say which build it is")
    if not (found := advisories.affecting(build)):
        return passed(_NAME, f"b{build}, with no known advisory")
    check = warned(_NAME, advisories.in_words(build, found), advisories.FIX)
    check.advisories = found
    return check
