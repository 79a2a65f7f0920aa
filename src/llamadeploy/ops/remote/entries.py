"""A file of deployments for a command that --host runs elsewhere, and that serves nothing."""

from collections.abc import Sequence
from dataclasses import replace

from llamadeploy.deploy.selection import Selection
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.profiles import pack_entry
from llamadeploy.ops.remote.uploads import Uploads
from llamadeploy.profile.deployments.entry import Entry
from llamadeploy.profile.deployments.keys import ORIGIN_KEY, Origin
from llamadeploy.profile.file_keys import Values
from llamadeploy.support import yamlfile

_CERTIFICATE = {"tls_cert", "tls_key"}


def pack_file(
    selection: Selection, hosts: Sequence[str], known: groups.Groups, uploads: Uploads
) -> str:
    """A copy with the entries that name no `host`, and those that name all of `hosts`."""
    wanted, packed, places, notes = set(groups.expand(hosts, known)), {}, {}, []
    for entry in selection.entries:
        with entry.named_in_errors():
            if entry.hosts and not wanted <= set(groups.expand(entry.hosts, known)):
                notes.append(f"`{entry.name}` is left out, as it is for {', '.join(entry.hosts)}.")
            else:
                packed[entry.name], places[entry.name] = _pack(entry, uploads), entry.place
    if not packed:
        message = f"No entry is for {', '.join(hosts)}. {' '.join(notes)}"
        raise InvalidInput("invalid-usage", message, "Give --host the entry's own host.")
    for note in notes:
        uploads.reporter.warn(note)
    text = yamlfile.dump({ORIGIN_KEY: Origin(places=places).model_dump(), "deployments": packed})
    return uploads.add_text(f"{selection.name}.yaml", text)


def _pack(entry: Entry, uploads: Uploads) -> Values:
    """A certificate is named and not sent, since only a server that starts needs its key."""
    given = entry.settings.explicit
    without = entry.settings.model_copy(update={"explicit": given - _CERTIFICATE})
    named = entry.settings.model_dump(mode="json", include=_CERTIFICATE & given)
    spellings = tuple(each for each in entry.spellings if each[0] not in _CERTIFICATE)
    return pack_entry(replace(entry, settings=without, spellings=spellings), uploads) | named
