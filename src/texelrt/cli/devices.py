"""`texelrt devices`"""

from texelrt.cli.display import DRIVER_ADVICE, say, table


def devices() -> None:
    """List the devices of each back end, or why it has none."""
    from texelrt.backends import survey

    answers = survey()
    found = [d for answer in answers.values() if not isinstance(answer, str) for d in answer]
    table(
        ("backend", "index", "name", "kind", "driver", "features"),
        [(d.backend, d.index, d.name, d.kind, d.driver, ", ".join(d.features)) for d in found],
    )
    for backend, answer in answers.items():
        if isinstance(answer, str):
            say(f"{backend}: {answer}")
    if all(device.kind == "host" for device in found):
        say(DRIVER_ADVICE)
