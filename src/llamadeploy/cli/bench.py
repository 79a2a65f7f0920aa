"""bench."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamadeploy.cli import options, output
from llamadeploy.errors import InvalidInput

if TYPE_CHECKING:
    from llamadeploy.ops.bench.figures import Figures

app = typer.Typer()

_KEY_VARIABLE = "LLAMADEPLOY_BENCH_KEY"
_MOST_TOKENS, _MOST_PIXELS = 1 << 24, 8192


def _token_count(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,8})([kK]?)", text)
    count = int(found[1]) * (1024 if found[2] else 1) if found else 0
    if not 2 <= count <= _MOST_TOKENS:
        raise typer.BadParameter("should be a number of tokens from 2 up, such as 512 or 8k.")
    return count


PromptTokens = Annotated[
    int | None,
    typer.Option("--prompt-tokens", parser=_token_count, metavar="N", help="A prompt's length."),
]
AnswerTokens = Annotated[
    int | None,
    typer.Option("--tokens", parser=_token_count, metavar="N", help="An answer's length."),
]


@app.command()
def bench(
    context: typer.Context,
    name: options.Name = None,
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Any OpenAI-compatible server.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Where there are several.")
    ] = None,
    key_file: Annotated[
        Path | None,
        typer.Option("--key-file", metavar="FILE", help=f"--url's key. Default: ${_KEY_VARIABLE}."),
    ] = None,
    prompt_tokens: PromptTokens = None,
    tokens: AnswerTokens = None,
    runs: Annotated[
        int | None, typer.Option("--runs", min=1, metavar="N", help="After the warm-up.")
    ] = None,
    clients: Annotated[
        int, typer.Option("--clients", min=1, max=256, metavar="N", help="Requests at once.")
    ] = 1,
    vision: Annotated[bool, typer.Option("--vision", help="Send a new image each time.")] = False,
    image_size: Annotated[
        str | None, typer.Option("--image-size", metavar="WxH", help="Default: 640x480.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Measure the running server's speed, or any other's."""
    from llamadeploy.ops.bench.servers import bench_deployment, bench_url
    from llamadeploy.ops.bench.workload import Workload

    clashes = {
        "--url and --name can't both be given.": url is not None and name,
        "--key-file goes with --url; a deployment's own key is known.": key_file and url is None,
        "--image-size goes with --vision.": image_size and not vision,
        "With --vision, the image decides the prompt's length.": vision and prompt_tokens,
    }
    if clash := next(filter(clashes.get, clashes), None):
        raise InvalidInput("invalid-usage", clash, "See `llamadeploy bench --help`.")
    settings = options.settings_from(context)
    size = _pixels(image_size or "640x480") if vision else None
    workload = Workload(prompt_tokens, tokens, runs, clients, size)
    if url is None:
        figures = bench_deployment(settings, workload, output.reporter, model=model)
    else:
        key, timeout = _key(key_file), settings.probe_timeout
        figures = bench_url(url, workload, output.reporter, model=model, key=key, timeout=timeout)
    if as_json:
        output.json_result(figures.model_dump(mode="json"))
    else:
        _show(figures)


def _pixels(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]{0,3})x([1-9][0-9]{0,3})", text)
    if not found or max(map(int, found.groups())) > _MOST_PIXELS:
        message = f"--image-size should be a width and a height of up to {_MOST_PIXELS}."
        raise InvalidInput("invalid-usage", message, "Write it as --image-size 640x480.")
    return int(found[1]), int(found[2])


def _key(file: Path | None) -> str | None:
    if not file:
        return os.environ.get(_KEY_VARIABLE, "").strip() or None
    from llamadeploy.support import userfile

    lines = map(str.strip, "".join(userfile.decode([file.read_bytes()], "replace")).splitlines())
    if not (key := next((line for line in lines if line and not line.startswith("#")), None)):
        raise InvalidInput("invalid-usage", f"{file} holds no key.", "Put one on its first line.")
    return key


def _show(figures: "Figures") -> None:
    def figure(name: str, unit: str) -> str:
        spread = figures.spread[name]
        return f"{getattr(figures, name):.1f} {unit} ({spread.min:.1f} to {spread.max:.1f})"

    many, cycle, memory = figures.clients > 1, figures.cycle_ms, figures.peak_memory
    accepted = figures.draft_acceptance
    on_gpu = f", {memory.gpu_mib} MiB on the GPU" if memory and memory.gpu_mib else ""
    cached = f" ({figures.cached_tokens} cached)" if figures.cached_tokens else ""
    rows = {
        "Server": f"{figures.model} at {figures.url}",
        "Requests": f"{figures.runs}{f' from each of {figures.clients} clients' if many else ''}, "
        f"of {figures.prompt_tokens} tokens{cached} in and {figures.tokens} out",
        "Generation": figure("generation_tok_s", "tok/s for each client" if many else "tok/s"),
        "All clients": many and figure("total_tok_s", "tok/s, prompts' time included"),
        "Prompt": figure("prompt_tok_s", "tok/s"),
        "First token": figure("ttft_ms", "ms"),
        "Cycle": cycle and f"p50 {cycle.p50:.0f} ms, p95 {cycle.p95:.0f} ms",
        "Draft": accepted is not None and f"{accepted:.0%} accepted",
        "Peak memory": memory and f"{memory.ram_mib} MiB of RAM{on_gpu}",
    }
    output.table([(label, str(text)) for label, text in rows.items() if text])
    for finding in figures.findings:
        output.result(f"\nSlow: {finding.what}\nfix: {finding.fix}")
