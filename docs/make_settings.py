"""Writes docs/settings.md from mpitrain/config. A test fails when the page is out of date."""

import dataclasses
import json
from pathlib import Path

from mpitrain.config import PRESETS, Config, flags, to_changes
from mpitrain.config.help import help_of
from mpitrain.config.kinds import describe

PAGE = Path(__file__).with_name("settings.md")
OPENING = """# Settings

<!-- Made by `python docs/make_settings.py`. Edit mpitrain/config/, not this page. -->

Flags override the recipe, which overrides the preset. A recipe is a TOML file with any of the tables below, and
`--set SECTION.KEY=VALUE` reaches every key. `RUN/config.toml` holds the result, and is a recipe itself.

```toml
[train]
preset = "small"
steps = 20000

[model]
norm_place = "post"
```

A value outside its range is refused at once, with status 2. [Training](usage.md#start-and-resume) says what a resumed
run keeps, and what it may change.

## Presets

The defaults in the tables below are `tiny`'s. On a corpus of text, a translator's preset loses its encoder and its
label smoothing.

| Preset | Differs from the defaults in |
| --- | --- |"""


def page():
    lines, defaults = [OPENING], to_changes(Config()) | {"train.preset": None}
    for name, preset in PRESETS.items():
        own = {key: value for key, value in to_changes(preset).items() if defaults[key] not in (value, None)}
        if listed := ", ".join(f"{key.split('.')[1]} {value}" for key, value in own.items()):
            lines.append(f"| `{name}` | {listed} |")
    flag_of = {key: f"`--{flag.replace('_', '-')}`" for flag, key in flags.KEYS.items()}
    for section in dataclasses.fields(Config):
        lines += [f"\n## [{section.name}]\n", "| Key | Flag | Default | Takes | Meaning |", "| --- " * 5 + "|"]
        for field in dataclasses.fields(section.type):
            key = f"{section.name}.{field.name}"
            default = json.dumps(to_changes(Config())[key])
            cells = [f"`{field.name}`", flag_of.get(key, ""), f"`{default}`", describe(field.type), help_of(key)]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
