"""All that a client must know of a deployment, whether that is here, on a host or in a cluster."""

import re
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from llamadeploy.deploy import keys, lifecycle
from llamadeploy.deploy.kubernetes.status import ClusterStatus
from llamadeploy.deploy.local.deployment import LocalDeployment
from llamadeploy.deploy.results import ServedModel, Status
from llamadeploy.deploy.state.folder import command_for
from llamadeploy.deploy.state.key_file import KeyFile
from llamadeploy.errors import Failure, InvalidInput, suggest
from llamadeploy.ops.clients.tunnel import KubectlTunnel, SshTunnel
from llamadeploy.ops.remote import groups
from llamadeploy.ops.remote.job import Job, variables_to_send
from llamadeploy.ops.remote.runner import Console, Remote
from llamadeploy.plan.plan import Frozen
from llamadeploy.report import Reporter
from llamadeploy.server.client import Client
from llamadeploy.settings import Settings
from llamadeploy.support import files, network, paths

# Clients give up after 5 minutes of silence, and a long prompt, a model's load or a switch behind
# the gateway can take longer. This is the most that Claude Code accepts.
TIMEOUT_SECONDS = 1800


class Connection(Frozen):
    deployment: str
    url: str
    api_key: str | None
    ca_file: Path | None  # the root certificate, if the gateway is its own authority
    ca: str | None  # its text
    models: tuple[ServedModel, ...]
    problem: str | None = None
    host: str | None = None
    tunnel: KubectlTunnel | SshTunnel | None = None  # if `url` can't be reached from here
    url_is_given: bool = False  # so it may lead across a network

    def at(self, url: str) -> "Connection":
        """The same deployment, at an address that the user knows it by."""
        if not network.is_url(url, "http", "https") or re.search("[@?#]", url):
            message = "--url should be an http or https address, with no password or query."
            raise InvalidInput("invalid-usage", message, "Write it as --url http://gpu.lan:8089")
        try:
            httpx.URL(url).host.encode("idna")
        except (httpx.InvalidURL, UnicodeError) as error:
            message = f"--url {url!r} does not name a machine."
            raise InvalidInput("invalid-usage", message, "Check its spelling.") from error
        base = url.rstrip("/").removesuffix("/v1")
        return self.model_copy(update={"url": base, "tunnel": None, "url_is_given": True})

    def through(self, port: int) -> "Connection":
        """The same deployment, once its tunnel is open on this port."""
        scheme = urlsplit(self.url).scheme
        name = "localhost" if scheme == "https" else "127.0.0.1"  # as the certificate has it
        return self.model_copy(update={"url": f"{scheme}://{name}:{port}", "tunnel": None})

    def command(self, words: str) -> str:
        return command_for(self.deployment, words) + (f" --host {self.host}" if self.host else "")

    def check(self, reporter: Reporter) -> None:
        """Try the address, and only warn: a client may have a route or a CA that we lack."""
        try:
            TrustingClient(self).with_key(None).http.get("/health", timeout=5)
        except httpx.ReadTimeout:
            pass  # the gateway holds requests during a switch
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                reporter.warn(
                    f"A client may refuse the certificate at {self.url}: {error}. Give --url a "
                    "name that the certificate is for, and have the client trust its authority."
                )
            else:
                reporter.warn(f"{self.url} gave this machine no answer: {error}")


class TrustingClient(Client):
    """A client that also trusts the gateway's own authority."""

    def __init__(self, connection: Connection, *, verify: bool = True) -> None:
        super().__init__(connection.url, connection.api_key)
        try:
            trusted = verify and connection.url.startswith("https") and network.trusted()
        except OSError as error:
            raise network.network_fault(error) or error from None
        if trusted and connection.ca:
            trusted.load_verify_locations(cadata=connection.ca)
        self.http = httpx.Client(
            base_url=connection.url,
            auth=self._add_key,
            verify=trusted,
            trust_env=False,
            timeout=TIMEOUT_SECONDS,
            limits=httpx.Limits(max_keepalive_connections=0),
        )


def find(settings: Settings, reporter: Reporter, key_name: str | None = None) -> Connection:
    """The connection to a deployment that this machine manages."""
    status = lifecycle.status(settings, reporter, repeated=True)
    if not (status.running and status.url):
        message = f"The deployment `{status.name}` is not running."
        start = f"Start it with `{command_for(status.name, 'up PROFILE')}`."
        raise Failure("not-running", message, status.problem or start)
    tunnel = None
    if isinstance(status, ClusterStatus) and status.place and status.service:
        tunnel = KubectlTunnel(place=status.place, service=status.service)
    return Connection(
        deployment=status.name,
        url=status.url,
        api_key=_key(status, key_name),
        ca_file=status.ca_file,
        ca=status.ca_file.read_text() if status.ca_file else None,
        models=status.served,
        problem=status.problem,
        tunnel=tunnel,
    )


def find_on(remote: Remote, options: list[str]) -> Connection:
    """The connection to a host's deployment. `options` say which, and with which key."""
    job = Job(["connect", "openai", "--json", *options], variables_to_send(), changes=False)
    with closing(remote):
        outcome = groups.attempt(remote, job, Console())
    said = outcome.facts()
    if outcome.code:
        failure = Failure(said["cause"], said["message"], said["fix"], said["evidence"])
        if not outcome.failure:
            failure.message = f"On {remote.host}: {failure.message}"
        failure.exit_code, failure.details = outcome.code, {"host": remote.host}
        raise failure
    there = Connection(**said["connection"])
    tunnel = SshTunnel(host=remote.host, reaches=not there.tunnel)
    ca_file = None
    if there.ca:
        ca_file = paths.cache_dir() / "authorities" / f"{files.short_hash(there.ca)}.crt"
        files.write_atomic(ca_file, there.ca, 0o644)
    return there.model_copy(update={"host": remote.host, "tunnel": tunnel, "ca_file": ca_file})


def _key(status: Status, name: str | None) -> str | None:
    if not status.key_file:
        if name:
            fix = (
                f"Leave out --key-name, or run `{command_for(status.name, f'key create {name}')}`."
            )
            raise InvalidInput("no-such-key", "The server asks for no key.", fix)
        return None
    if not name:
        return next(iter(KeyFile(status.key_file).read()), None)
    secrets = {key.name: key.secret for key in keys.list_keys(LocalDeployment(status.name))}
    if name not in secrets:
        fix = suggest(name, list(secrets), f"There are: {', '.join(secrets)}.")
        raise InvalidInput("no-such-key", "There is no key of that name.", fix)
    return secrets[name]
