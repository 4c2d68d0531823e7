import dataclasses
import re
import sys

import click

import extproc.sim
from extproc.cli import cli
from tests.compat.facts import assert_kept, shown
from tests.support.command import run


def default_of(parameter):
    """Most flags leave their default to the settings, and show it only in their help. Prose there is passed over."""
    default = parameter.to_info_dict()["default"]
    if default is not None:
        return str(default).lower() if isinstance(default, bool) else str(default)
    found = re.search(r"Default: (\S+)\.$", getattr(parameter, "help", None) or "")
    return found[1] if found else "none"


def parameter_facts(parameter):
    yield f"defaults to {default_of(parameter)}"
    yield "is repeatable" if parameter.multiple else "is given once"
    if not parameter.required:
        yield "is optional"
    if parameter.envvar:
        yield f"is also {parameter.envvar}"
    for choice in getattr(parameter.type, "choices", ()):
        yield f"accepts {choice}"


def command_facts(context):
    yield context.command_path
    for position, parameter in enumerate(context.command.get_params(context)):
        names = parameter.opts if isinstance(parameter, click.Option) else [f"argument {position}"]
        for name in names:
            yield from (f"{context.command_path} {name} {fact}" for fact in parameter_facts(parameter))


def test_commands_and_flags():
    root = click.Context(cli, info_name="kvpick", **cli.context_settings)
    facts = list(command_facts(root))
    for name in cli.list_commands(root):
        facts += command_facts(click.Context(cli.get_command(root, name), root, name))
    assert_kept("commands", facts)


def test_the_forms_that_values_take():
    root = click.Context(cli)
    serve = cli.get_command(root, "serve")
    facts = []
    forms = ["--hold", "--hold=true", "--hold=false", "--objective=gold=-1", "--log-level=DEBUG"]
    forms += ['--chat-template-kwargs={"a": 1}', "--bind-address=[::1]"]
    forms += [f"--max-body-bytes={size}" for size in ("1024", "64MiB", "2Gi", "5kb", "1.5GB", "1e+06")]
    forms += [f"--hold-timeout={time}" for time in ("30", "0.5", "200ms", "30s", "10m", "1h")]
    for form in forms:
        serve.make_context("serve", [form], root)
        facts.append(f"kvpick serve {form} is accepted")
    assert_kept("value-forms", facts)


async def test_the_simulated_engine():
    status, out, _ = await run(sys.executable, "-m", "extproc.sim", "--help", env={"NO_COLOR": "1"})
    assert status == 0
    facts = [f"extproc.sim.{name}" for name in extproc.sim.__all__]
    for flag, rest in re.findall(r"^  (--[a-z-]+)(.*)", out, re.MULTILINE):
        facts.append(flag)
        if "..." in rest:
            facts.append(f"{flag} is repeatable")
        if choices := re.search(r"\{(.*)\}", rest):
            facts += [f"{flag} accepts {choice}" for choice in choices[1].split(",")]
    for name, default in dataclasses.asdict(extproc.sim.EngineConfig("MODEL")).items():
        facts.append(f"--{name.replace('_', '-')} defaults to {shown(default)}")
    assert_kept("sim", facts)
