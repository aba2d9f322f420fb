"""Writes docs/flags.md from the flags' declarations. `make docs` runs it."""

from baton.cli.commands import COMMANDS

INTRODUCTION = """\
# Flags

<!-- `make docs` generates this page from the flags' declarations. -->

Each flag can also be a key in a `--config` file, or a `BATON_*` variable: see [Configuring](running.md#configuring).
`--no-` before a switch turns it off. A command's `--help` lists its own flags.
"""


def cells(flag):
    value = "" if flag.is_switch or flag.type.choices else f" {flag.type.metavar}"
    if flag.type.variadic:
        value += " ..."
    spellings = ", ".join(f"`{spelling}`" for spelling in (*flag.aliases, f"--{flag.name}{value}"))
    meaning = flag.help
    if flag.type.choices:
        meaning = ", ".join(f"`{choice}`" for choice in flag.type.choices) + f": {meaning}"
    default = "required" if flag.is_required and flag.name != "model" else flag.default_text
    return spellings, default.replace("*", r"\*"), meaning.replace("*", r"\*")


def sections():
    """Maps each heading to its rows, and each row's cells to the commands that have that flag."""
    headings = {}
    for command in COMMANDS.values():
        for heading, flags in command.flags_by_heading().items():
            for flag in flags:
                if flag.help:
                    headings.setdefault(heading, {}).setdefault(cells(flag), []).append(command.name)
    return headings


def page():
    lines = [INTRODUCTION]
    for heading, rows in sections().items():
        commands = [", ".join(names) for names in rows.values()]
        lines += [f"## {heading}", ""]
        if len(set(commands)) == 1:
            lines += [f"Commands: {commands[0]}.", "", "| Flag | Default | Meaning |", "|---|---|---|"]
            lines += [f"| {' | '.join(row)} |" for row in rows]
        else:
            lines += ["| Flag | Default | Meaning | Commands |", "|---|---|---|---|"]
            lines += [f"| {' | '.join(row)} | {names} |" for row, names in zip(rows, commands, strict=True)]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
