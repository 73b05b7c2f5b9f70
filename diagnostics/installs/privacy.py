"""Takes the names of people and machines out of text that is meant for a public bug report."""

import getpass
import platform
import re
from contextlib import suppress
from pathlib import Path

_HOMES = re.compile(r"(/home/|/Users/|/users/|:\\Users\\)[^/\\\s]+")


def anonymous(text: str) -> str:
    host = platform.node()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "USER"
    with suppress(RuntimeError):
        if len(home := str(Path.home())) > 1:
            text = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text)
    text = _HOMES.sub(r"\1USER", text)
    for name, stand_in in names.items():
        if name:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", stand_in, text)
    return text
