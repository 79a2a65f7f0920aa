"""A client's settings, from its template. docs/clients.md says what a template gets and sets."""

import json
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import jinja2
from pydantic import Field, ValidationError

from llamadeploy.deploy.results import ServedModel
from llamadeploy.errors import Failure, InvalidInput, suggest
from llamadeploy.ops.clients import models
from llamadeploy.ops.clients.connection import TIMEOUT_SECONDS, Connection
from llamadeploy.plan.auto import rules
from llamadeploy.plan.plan import Frozen
from llamadeploy.report import Reporter
from llamadeploy.support import paths

_MOST_OUTPUT_TOKENS = 32000
_, _LEAST_FOR_AGENTS = rules.CONTEXT["agent"]
# What YAML or TOML would refuse or take for a line's end, and JSON leaves as it is.
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")

FileName = Annotated[str, Field(pattern=r"^(\w[\w.-]*/)*\w[\w.-]*$")]  # inside its folder


class Setup(Frozen):
    """What a template prints, and the variables that it sets."""

    text: str
    base_url: str
    where: str = ""  # what to do with the text
    agent: bool = False
    embeds: bool = False  # it has a use for a model that writes no text
    command: tuple[str, ...] = ()
    install: str = ""
    env: dict[str, str | None] = Field(default_factory=dict)  # None takes a variable away
    files: dict[FileName, str] = Field(default_factory=dict)


def available() -> dict[str, Path]:
    """Each client's template. The user's own come before ours."""
    folders = (paths.shipped_dir() / "templates" / "clients", paths.config_dir() / "clients")
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.j2"))}


def find(client: str) -> Path:
    known = available()
    if client not in known:
        fix = suggest(client, list(known), f"There are: {', '.join(sorted(known))}.")
        raise InvalidInput("invalid-usage", f"There is no client `{client}`.", fix)
    return known[client]


def set_up(
    template: Path,
    connection: Connection,
    model: ServedModel,
    reporter: Reporter,
    folder: Path = Path(),
) -> Setup:
    """Fill a template in, and warn if the model may fail that client. Its files go in `folder`."""
    if model.context is None:
        message = f"The size of {model.name}'s context is not on record."
        raise Failure("not-running", message, f"`{connection.command('verify')}` finds it.")
    setup = _fill(template, _values(connection, model) | {"folder": str(folder)})
    if not setup.embeds:
        models.require_generates(model, template.stem)
    if setup.agent and "agent" not in model.capabilities:
        reporter.warn(
            f"{model.name} was not proven for agents, so {template.stem} may fail on it. To have "
            "that checked, deploy it with --use agent."
        )
    if setup.agent and model.context < _LEAST_FOR_AGENTS:
        reporter.warn(
            f"A slot holds only {model.context:,} tokens, and an agent's own instructions can take "
            "20,000. Raise `context`, or lower `parallel`."
        )
    return setup


def _values(connection: Connection, chosen: ServedModel) -> dict[str, object]:
    def described(fits: Callable[[ServedModel], bool]) -> list[dict[str, object]]:
        return [
            model.model_dump() | {"output": min(model.context // 4, _MOST_OUTPUT_TOKENS)}
            for model in sorted(connection.models, key=lambda model: model != chosen)
            if model.context and fits(model)
        ]

    return {
        "url": connection.url,
        "key": connection.api_key or "none",  # most clients refuse to start without one
        "ca_file": connection.ca_file and str(connection.ca_file),
        "timeout": TIMEOUT_SECONDS,
        "model": described(lambda model: model == chosen)[0],
        "models": described(lambda model: model.generates),
        "embedders": described(lambda model: "embeddings" in model.capabilities),
        "rerankers": described(lambda model: "rerank" in model.capabilities),
    }


def _fill(template: Path, values: dict[str, object]) -> Setup:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(quoted=_quoted, json=_json, shell=shlex.quote, exports=_exports)
    try:
        module = environment.from_string(template.read_text("utf-8-sig")).make_module(values)
        given = {"base_url": f"{values['url']}/v1", **vars(module), "text": str(module)}
        return Setup.model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]  # its own text would quote the values, and so the key
        place, problem = "", f"`{'.'.join(map(str, fault['loc']))}`: {fault['msg']}"
    except jinja2.TemplateSyntaxError as error:
        place, problem = f":{error.lineno}", f"{error.message}"
    except Exception as error:  # a template can raise whatever Python can
        place, problem = "", str(error)
    message = f"{template}{place}: {problem.rstrip('.')}."
    raise InvalidInput("invalid-config", message, "Correct the template.")


def _quoted(value: object, indent: int | None = None) -> str:
    """A string that JSON, YAML, TOML and Python all read alike."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=_not_json)
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _not_json(value: object) -> str:
    return str(value)  # a path; for an undefined name, this raises the error that names it


def _json(value: object) -> str:
    return _quoted(value, indent=2)


def _exports(env: dict[str, str | None]) -> str:
    return "\n".join(
        f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in env.items()
    )
