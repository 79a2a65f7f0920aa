"""A Plan as Kubernetes manifests. They never hold a secret."""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml
from pydantic import Field

from llamadeploy.plan.plan import CONTAINER_PORT, Frozen, Plan
from llamadeploy.server.probes import (
    ANSWER_TOKENS,
    ANY_TEXT,
    GREEDY,
    NO_SAMPLERS,
    THINKING_TOKENS,
    Probe,
    chat_body,
)
from llamadeploy.server.retrieval_probes import RERANK_PROBES
from llamadeploy.support import paths, templating
from llamadeploy.support.files import short_hash

OWNER, REVISION = "llamadeploy/owner", "llamadeploy/revision"
_SCRIPTS = ("fetch.sh", "ask.sh", "probe.sh", "drain.sh")
# One of the proof's own questions, so that a model which passes that can't fail this.
_STANDARD = Probe(prompt="What is the capital of Japan?", expect="Tokyo")
_PENALTY = re.compile(r"[-_](penalty|dry|xtc|typical|dynatemp|samplers?)(\b|_)", re.IGNORECASE)


class Download(Frozen):
    """One file that a pod fetches before its server starts."""

    target: str  # where the server reads it
    path: str  # of its URL on the Hub
    hash: str | None = None  # None: the pod asks the Hub
    size: int = 0


class ManifestValues(Frozen):
    """What the manifests need besides a Plan."""

    downloads: tuple[Download, ...]
    hub: str
    namespace: str | None = None
    replicas: int = 1
    overlap: bool = False  # a new pod starts before an old one stops
    archs: tuple[int, ...] = ()
    cpu_arch: str = "amd64"
    node_labels: dict[str, str] = Field(default_factory=dict)
    runtime_class: str | None = None
    memory_limit: str | None = None
    weights_claim: str | None = None
    pull_secret: str | None = None
    hf_secret: str | None = None  # the user's own Secret
    copied_token: str | None = None  # the Secret that we made of HF_TOKEN
    chat_template: str | None = None
    texts: dict[str, str] = Field(default_factory=dict)  # the profile's other files, by name
    start_seconds: int = 900
    probe_seconds: int = 600
    grace_seconds: int = 70
    restarts: int = 0  # raised to replace pods whose plan has not changed


@dataclass(frozen=True)
class Names:
    """The names of one deployment's objects."""

    deployment: str

    @property
    def main(self) -> str:
        return f"llamadeploy-{self.deployment}".replace("_", "-").rstrip("-")

    @property
    def key(self) -> str:
        return f"{self.main}-key"

    @property
    def hub(self) -> str:
        return f"{self.main}-hub"

    @property
    def image_check(self) -> str:
        return f"{self.main}-trial"

    @property
    def selector(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "llama-server", "app.kubernetes.io/instance": self.main}


class Manifests(Frozen):
    text: str
    revision: str  # a label of the pods, which changes when they have to be replaced

    def objects(self) -> list[dict[str, Any]]:
        return [each for each in yaml.safe_load_all(self.text) if each]


@dataclass(frozen=True)
class _Question:
    path: str
    body: dict[str, Any]
    answer: str  # as it stands in the reply's JSON


def manifests(plan: Plan, values: ManifestValues, owner: str | None = None) -> Manifests:
    """A plan's manifests. With no `owner` they are an export, which llamadeploy leaves alone."""
    names, question = Names(plan.name), _question(plan)
    config = _config(values, question)
    labels = names.selector | ({OWNER: owner} if owner else {})
    # A CUDA image asks NVIDIA's runtime for every GPU of its node, unless told otherwise.
    hidden = {} if plan.device.is_gpu else {"NVIDIA_VISIBLE_DEVICES": "void"}
    fill = partial(
        templating.fill,
        "kubernetes/manifests.yaml.j2",
        plan=plan,
        values=values,
        names=names,
        labels=labels,
        config=config,
        config_name=f"{names.main}-{digest(config)}",
        env=hidden | plan.env,
        scratch=["tmp", *(["slots"] if any(m.kind == "slots" for m in plan.files) else [])],
        question_path=question.path,
        container_port=CONTAINER_PORT,
        quoted=_quoted,
    )
    *_, deployment = yaml.safe_load_all(fill(pod_labels=labels))
    revision = digest(deployment["spec"]["template"])
    return Manifests(text=fill(pod_labels=labels | {REVISION: revision}), revision=revision)


def image_check_pod(plan: Plan, values: ManifestValues, owner: str) -> dict[str, Any]:
    """A pod that runs `--help` where the server would. It has no GPU, and is not in the Service."""
    text = templating.fill(
        "kubernetes/image-check.yaml.j2",
        plan=plan,
        values=values,
        name=Names(plan.name).image_check,
        labels={OWNER: owner},
        quoted=_quoted,
    )
    return dict(yaml.safe_load(text))


def digest(value: object) -> str:
    return short_hash(json.dumps(value, sort_keys=True), 10)


def _quoted(value: str | dict[str, str]) -> str:
    """YAML on one line."""
    return yaml.safe_dump(value, default_style='"', default_flow_style=True, width=2**31).strip()


def _config(values: ManifestValues, question: _Question) -> dict[str, str]:
    folder = paths.shipped_dir() / "templates" / "kubernetes"
    files = {name: (folder / name).read_text(encoding="utf-8") for name in _SCRIPTS}
    files["question.json"] = json.dumps(question.body | {"max_tokens": ANSWER_TOKENS})
    thinking = question.body | {"max_tokens": THINKING_TOKENS}
    files["question-to-think-about.json"] = json.dumps(thinking)
    files["answer"] = question.answer
    if values.chat_template is not None:
        files["chat-template.jinja"] = values.chat_template
    return files | values.texts


def _question(plan: Plan) -> _Question:
    """The start-up probe's question. That has only curl and grep to judge the reply with."""
    own = plan.expectations.probes
    if own == ():  # this asks the model nothing, and is answered once it has loaded
        return _Question("/detokenize", {"tokens": []}, '"content":"')
    if plan.expectations.use == "rerank":
        ranked = next(each for each in (*(own or ()), *RERANK_PROBES) if each.kind == "rerank")
        asked = {"query": ranked.prompt, "documents": [ranked.unlike, ranked.expect]}
        return _Question("/v1/rerank", asked, '"results":[{"index":1')
    if plan.expectations.embeddings:
        path = "/v1/embeddings" if plan.expectations.pooled else "/embeddings"
        return _Question(path, {"input": "Hello"}, '"embedding":[')
    usable = [p for p in own or [_STANDARD] if not (p.image or p.unlike or p.tools)]
    probe = next(iter(usable), _STANDARD)
    answer = json.dumps(probe.expect, ensure_ascii=False)[1:-1] if usable else '"content":"'
    if probe.kind == "completion":  # the whole reply would repeat the prompt
        path = "/completion"
        body = {"prompt": probe.prompt, "response_fields": ["content"]} | GREEDY
    else:
        path, body = "/v1/chat/completions", chat_body(probe.prompt)
    if plan.has_grammar and not own:
        body |= ANY_TEXT
    # Only where it is needed, since a changed question replaces the pods.
    if not _PENALTY.search(" ".join([*plan.flags, *plan.env])):
        body = {key: value for key, value in body.items() if key not in NO_SAMPLERS}
    return _Question(path, body, answer)
