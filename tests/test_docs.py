"""The manual against the product: its links, its examples and its lists."""

import re
import shlex
from functools import cache
from itertools import takewhile

import pytest
import typer
import yaml
from markdown_it import MarkdownIt
from rig import ROOT, clients

from llamadeploy.cli.main import _with_host, make_app
from llamadeploy.errors import InvalidInput
from llamadeploy.ops.clients import templates
from llamadeploy.profile.deployments.read import read
from llamadeploy.profile.loader import load, names_a_file
from llamadeploy.settings import Settings, load_settings

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
TROUBLESHOOTING = ROOT / "docs/troubleshooting.md"
# These quote the options of many other programs.
NOT_ONLY_OURS = {"troubleshooting.md", "development.md"}
OTHERS_FLAGS = {
    # llama-server
    "--cors-origins", "--device", "--fit", "--load-mode", "--models-memory-margin", "--no-mmap",
    "--no-models-autoload", "--no-webui", "--override-kv", "--rpc", "--split-mode", "--swa-full",
    "--tensor-split", "--timeout", "--cors-*", "--path", "--mcp-servers-config", "--temp", "--lora",
    "--top-k", "--lora-scaled", "--reranking", "--embeddings", "--pooling", "--no-mmproj",
    "--lookup-cache-dynamic", "--fit-target",
    # docker run, and scripts/benchmark
    "--env-file", "--mount", "--cuda-bin", "--unpinned-bin", "--no-gpu",
}  # fmt: skip

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page, kind):
    return [part for block in blocks(page) for part in block.children or () if part.type == kind]


def spans(page):
    return [part.content for part in inline(page, "code_inline")]


def links(page):
    return [part.attrs["href"] for part in inline(page, "link_open")]


def examples(page, language):
    return [block.content for block in blocks(page) if block.info == language]


def anchors(page):
    """As GitHub makes them."""
    found = blocks(page)
    titles = [found[at + 1].content for at, one in enumerate(found) if one.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def table_rows(page, first_heading):
    """The cells of the rows of each table that starts with this heading."""
    text = page.read_text(encoding="utf-8")
    tables = re.findall(rf"^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in "".join(tables).splitlines()]


@cache
def commands():
    """By their words. The root's are ()."""
    found = [((), _with_host(make_app()))]
    for words, command in found:
        found += [((*words, name), sub) for name, sub in getattr(command, "commands", {}).items()]
    return dict(found)


def options(command):
    names = (name for one in command.params for name in (*one.opts, *one.secondary_opts))
    return {"--help", *(name for name in names if name.startswith("-"))}


def command_lines(script):
    """The arguments of each llamadeploy command in a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if re.search(r"(^|[ /])llamadeploy ", line):
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            arguments = None
            for word in [*lexer, ";"]:
                if arguments is None:
                    arguments = [] if word in ("llamadeploy", "./llamadeploy") else None
                elif word[0] in lexer.punctuation_chars:
                    yield arguments
                    arguments = None
                else:
                    arguments.append(word)


def check_names(arguments):
    """Returns the command that they name and the rest of them, whose options it must have."""
    words, rest = (), list(arguments)
    while rest and (*words, rest[0]) in commands():
        words += (rest.pop(0),)
    if words == ("router",) and rest:
        words += ("up",)
    command = commands()[words]
    if rest and hasattr(command, "commands"):
        assert not rest[0].islower() or rest[0].startswith("-"), f"no command {rest[0]}"
    ours = takewhile(lambda word: word != "--", rest)
    unknown = {word for word in ours if re.match("--?[a-z]", word)} - options(command)
    assert not unknown, f"`{' '.join(words)}` has no {unknown}"
    return command, rest


def check_example(arguments):
    """The product parses it, and loads its settings and any built-in profile that it names."""
    command, rest = check_names(arguments)
    if command is commands()[()] or "--help" in rest:  # merely parsing these would act
        return
    given = command.make_context("llamadeploy", rest).params
    load_settings(**{name: given[name] for name in given.keys() & Settings.model_fields.keys()})
    for name in filter(None, given.get("profiles") or [given.get("profile")]):
        built_in = "smollm" if names_a_file(name) else name.removesuffix("-tuned")
        load(built_in, given.get("overrides") or ())


@each_page
def test_links_and_anchors_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        if not name.startswith("https://"):
            target = page.parent / name if name else page
            assert target.exists(), link
            assert not anchor or anchors(target).count(anchor) == 1, link
    assert [part.content for part in inline(page, "text") if "](" in part.content] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(.*?)\)", " ".join(row[0] for row in table_rows(README, "Page")))
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_pages_that_messages_name_exist():
    sources = [path for kind in ("py", "yaml") for path in ROOT.glob(f"src/**/*.{kind}")]
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    named = {ROOT / name for name in re.findall(r"(?<![\w/])docs/[\w-]+\.md", text)}
    assert named and named <= set(PAGES)


@each_page
def test_the_commands_in_examples_are_valid(page):
    for arguments in command_lines("\n".join(examples(page, "sh"))):
        check_example(arguments)


@each_page
def test_the_commands_and_options_in_prose_exist(page):
    for span in spans(page):
        first = span.split()[0]
        if first in ("llamadeploy", "./llamadeploy"):
            for arguments in command_lines(span):
                check_names(arguments)
        elif page.name in NOT_ONLY_OURS:
            continue
        elif (first,) in commands():
            check_names(span.split())
        elif re.match("--[a-z]", first):
            assert first in OTHERS_FLAGS.union(*map(options, commands().values()))


@pytest.mark.parametrize(
    "line",
    [
        "llamadeploy serve qwen",
        "llamadeploy key delete phone",
        "llamadeploy up",
        "llamadeploy up qwen9",
        "llamadeploy up qwen --port",
        "llamadeploy up qwen --runtime podman",
        "llamadeploy up qwen \\\n --set contxt=4k",
        "llamadeploy router qwen --deep",
        "llamadeploy down qwen",
        "llamadeploy tune --goal memory",
        "cat log | ./llamadeploy diagnose - --watch >out",
    ],
)
def test_a_wrong_example_is_noticed(line):
    (arguments,) = command_lines(line)
    with pytest.raises((AssertionError, InvalidInput, typer.TyperException)):
        check_example(arguments)


@each_page
def test_the_profiles_and_settings_in_examples_load(page, tmp_path):
    for text in examples(page, "yaml"):
        values = yaml.safe_load(text)
        (file := tmp_path / "example.yaml").write_text(text, encoding="utf-8")
        if "deployments" in values:
            assert read(file).entries
        elif values.keys() & {"model", "extends"}:
            load(str(file))
        elif not values.keys() & {"apiVersion", "scrape_configs"}:  # Kubernetes and Prometheus
            Settings(**values)


@each_page
def test_the_causes_that_it_names_exist(page):
    text = page.read_text(encoding="utf-8")
    named = re.findall(r"(?:fails?|refused)\s+with\s+`([a-z-]+)`(?:\s+or\s+`([a-z-]+)`)?", text)
    assert {cause for pair in named for cause in pair if cause} <= set(spans(TROUBLESHOOTING))


def test_every_command_is_listed():
    cells = " ".join(row[0] for row in table_rows(ROOT / "docs/commands.md", "Command"))
    listed = {tuple(words.split()) for words in re.findall(r"`([a-z][a-z ]*)", cells)}
    groups = {words[:-1] for words in commands()}
    assert commands().keys() - groups <= listed <= commands().keys()


def test_every_client_is_listed_with_the_version_that_is_tested():
    page = ROOT / "docs/clients.md"
    assert {row[0].strip("`") for row in table_rows(page, "Client")} == set(templates.available())
    versions = " ".join(row[0] for row in table_rows(page, "Version"))
    pins = re.findall(r"^(?:openai|anthropic)==.*", (ROOT / "constraints.txt").read_text(), re.M)
    for pin in (*pins, *clients.FROM_NPM, *clients.FROM_PYPI.values()):
        assert re.split("[@=]", pin)[-1] in versions, pin


def test_every_setting_is_listed_with_its_default():
    pages = (ROOT / "docs/commands.md", ROOT / "docs/kubernetes.md")
    rows = [row for page in pages for row in table_rows(page, "Setting")]
    defaults = {name.strip("`"): default.strip("`") for name, _, default, _ in rows}
    assert defaults.keys() == Settings.model_fields.keys() - {"explicit"}
    for name, field in Settings.model_fields.items():
        if field.default not in (None, (), {}, frozenset()):
            assert defaults[name] == ("On" if field.default is True else str(field.default)), name
