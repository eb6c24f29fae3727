"""Writes docs/settings.md from mpitrain/config. A test fails when the page is out of date."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from mpitrain.config import PRESETS, Config, flags, to_changes
from mpitrain.config.help import help_of

PAGE = Path(__file__).with_name("settings.md")
OPENING = """# Settings

<!-- Made by `python docs/make_settings.py`. Edit mpitrain/config/, not this page. -->

Flags override the recipe, which overrides the preset. A recipe is a TOML file with any of the tables below, and
`--set SECTION.KEY=VALUE` reaches every key. `RUN/config.toml` holds the result, and is a recipe itself. A value
outside its range, or one that can have no effect, is refused. [Training](usage.md#start-and-resume) says what a
resumed run may change. Each line gives a key with its default, its flag, and its choices or limits.

## Presets

The defaults below are `tiny`'s. For a language model, a translator's preset loses its encoder and its label smoothing.

| Preset | Differs from the defaults in |
| --- | --- |"""


def limits(kind):
    """The choices or the range, unless the default's type says it all."""
    if get_origin(kind) is Literal:
        return f" ({', '.join(map(str, get_args(kind)))})"
    words = get_args(kind)[1].words if get_origin(kind) is Annotated else ""
    bounds = re.fullmatch(r"from (\S+) to (\S+)", words)
    return f" ({bounds[1]}..{bounds[2]})" if bounds else ""


def page():
    lines, defaults = [OPENING], to_changes(Config()) | {"train.preset": None}
    for name, preset in PRESETS.items():
        own = {key: value for key, value in to_changes(preset).items() if defaults[key] not in (value, None)}
        if listed := ", ".join(f"{key.split('.')[1]}={value}" for key, value in own.items()):
            lines.append(f"| `{name}` | {listed} |")
    flag_of = {key: f" `--{flag.replace('_', '-')}`" for flag, key in flags.KEYS.items()}
    for section in dataclasses.fields(Config):
        lines.append(f"\n## [{section.name}]\n")
        for field in dataclasses.fields(section.type):
            key = f"{section.name}.{field.name}"
            default = json.dumps(to_changes(Config())[key])
            lines.append(f"- `{field.name}={default}`{flag_of.get(key, '')}{limits(field.type)}: {help_of(key)}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
