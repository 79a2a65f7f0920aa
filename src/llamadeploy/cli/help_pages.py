"""The layout of --help: commands and options by subject, and examples."""

from functools import partial
from typing import Any

from llamadeploy.cli import options

_COMMANDS = {
    "Serve": ("up", "switch", "upgrade", "restart", "rollback", "down", "router"),
    "Keep a machine in one file": ("apply", "export"),
    "Use it": ("chat", "connect", "launch"),
    "Check on it": ("ls", "status", "logs", "verify", "diagnose", "watchdog"),
    "Manage a running server": ("key", "slots", "bench", "tune"),
    "Choose what to serve": ("profiles", "plan", "render"),
    "Get weights and llama.cpp": ("pull", "build", "targets", "bundle", "prune"),
    "Set up the machine": ("doctor", "provision", "uninstall"),
}
_OPTIONS = {
    "Address": tuple(options.ADDRESS),
    "Server": tuple(options.SERVER),
    "Gateway": tuple(options.GATEWAY),
    "Kubernetes": ("kube_context", "pin", *options.PODS),
}
_EXAMPLES = {
    "": ("up qwen", "status", "switch gemma4-e2b", "rollback"),
    "up": ("up qwen", "up ./model.gguf --set context=16384", "up qwen --bind 0.0.0.0 --gateway"),
    "switch": ("switch gemma4-e2b",),
    "upgrade": ("upgrade --dry-run", "upgrade", "upgrade --server-bin ./build/bin/llama-server"),
    "apply": ("apply --dry-run", "apply", "apply boxes.yaml --prune", "apply --check"),
    "export": ("export > llamadeploy.yaml",),
    "router": ("router qwen gemma4-e2b", "router list"),
    "chat": ("chat", "chat 'Review this' < change.diff", "chat --image cat.png 'What is this?'"),
    "connect": ("connect opencode", "connect continue --url http://gpu.lan:8089 --key-name laptop"),
    "launch": ("launch claude", "launch codex --host gpu1 -- exec 'Fix the failing test'"),
    "plan": ("plan qwen --vram 6G --ram 32G",),
    "render": ("render qwen --target sm_86 > compose.yaml",),
    "key": ("key create laptop", "key revoke laptop"),
    "diagnose": ("diagnose server.log",),
    "bundle": ("bundle create qwen --target sm_86 --output qwen.tar", "bundle load qwen.tar"),
}


def arrange(command: Any) -> None:
    """Give a command this layout. Typer's own groups need Rich, which is slow to import."""
    command.format_options = partial(_write_sections, command)


def _write_sections(command: Any, context: Any, formatter: Any) -> None:
    is_root = context.parent is None
    first = ["Arguments", *_COMMANDS, "Commands", "Options", *_OPTIONS]
    sections: dict[str, list[tuple[str, str]]] = {title: [] for title in first}
    for name, each in sorted(getattr(command, "commands", {}).items(), key=_place):
        title = _subject(name, _COMMANDS, "Commands") if is_root else "Commands"
        sections[title].append((name, each.get_short_help_str(limit=200)))
    for parameter in command.get_params(context):
        if row := parameter.get_help_record(context):
            usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
            sections[_subject(parameter.name, _OPTIONS, usual)].append(row)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)
    if examples := _EXAMPLES.get(context.command_path.partition(" ")[2]):
        with formatter.section("Examples"):
            for example in examples:
                formatter.write(f"  llamadeploy {example}\n")


def _subject(name: str, subjects: dict[str, Any], otherwise: str) -> str:
    return next((title for title, names in subjects.items() if name in names), otherwise)


def _place(command: tuple[str, object]) -> int:
    listed = [name for names in _COMMANDS.values() for name in names]
    return listed.index(command[0]) if command[0] in listed else len(listed)
