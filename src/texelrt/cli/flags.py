"""`texelrt flags`"""

from dataclasses import fields

from texelrt.cli import options
from texelrt.cli.display import say, table
from texelrt.flags import PREFIX, Flags, resolve


def flags(flag: options.Flag = None) -> None:
    """List each flag with its default and meaning."""
    defaults, current = vars(Flags()), resolve(**options.pairs("--flag", flag))
    rows = [
        (row.name, _spell(defaults[row.name]), row.metadata["meaning"]) for row in fields(Flags)
    ]
    table(("flag", "default", "meaning"), rows)
    print()
    for name, value in current.changed().items():
        say(f"Set now: {name}={_spell(value)}")
    say(f"Set one with --flag name=value, {PREFIX}<NAME> in the environment, or as a keyword.")


def _spell(value: object) -> str:
    if isinstance(value, frozenset):
        value = ",".join(sorted(value))
    return (value or '""') if isinstance(value, str) else str(value).lower()
