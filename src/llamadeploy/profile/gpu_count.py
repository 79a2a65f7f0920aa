"""How many GPUs a profile's own flags ask for, where we can't count a machine's."""

import re
from collections.abc import Iterator
from itertools import pairwise

from llamadeploy.profile.schema import Profile

_SHORT = {
    "-ts": "--tensor-split",
    "-mg": "--main-gpu",
    "-sm": "--split-mode",
    "-fitt": "--fit-target",
    "-devd": "--device-draft",
    "-mmdev": "--mmproj-device",
    "-ot": "--override-tensor",
    "-otd": "--override-tensor-draft",
}


def gpus_named(profile: Profile) -> int:
    """The GPUs that the flags refer to, at least one. Nonsense is left for the server to refuse."""
    given = [*_flags(profile)]
    last = dict(given)
    placing = [value for flag, value in given if re.search("device|override-tensor", flag)]
    counts = [int(n) + 1 for value in placing for n in re.findall(r"\bCUDA(\d\d?)\b", value)]
    counts.append(len(profile.env.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    shares = re.split("[,/]+", last.get("--tensor-split", ""))
    counts += [n for n, share in enumerate(shares, 1) if re.search("[1-9]", share)]
    counts.append(len(re.findall(r"\d+", last.get("--fit-target", ""))))
    if re.fullmatch(r"\d\d?", main := last.get("--main-gpu", "")):
        counts.append(int(main) + 1)
    return max(counts)


def splits_tensors(profile: Profile) -> bool:
    """Whether its split mode is one for several GPUs, which does not say how many."""
    return dict(_flags(profile)).get("--split-mode") in ("row", "tensor")


def _flags(profile: Profile) -> Iterator[tuple[str, str]]:
    """The flags by their long names, in the order in which the server reads them."""
    for name, value in profile.env.items():
        if name.startswith("LLAMA_ARG_"):
            yield name.replace("LLAMA_ARG_", "--").lower().replace("_", "-"), value
        elif name == "MTMD_BACKEND_DEVICE":
            yield "--mmproj-device", value
    yield from (("--override-tensor", each) for each in profile.override_tensors)
    if profile.split_mode:
        yield "--split-mode", profile.split_mode
    for flag, value in pairwise(profile.extra_args):
        if flag.startswith("-"):
            yield _SHORT.get(flag, flag.replace("_", "-")), value
