"""What an export says of the program. People pass exports on, so it has no command line."""

from pathlib import PureWindowsPath

from torchblame.store.meta import ProcessMeta


def script_name(meta: ProcessMeta) -> list[str]:
    """`argv` less its arguments and its folders."""
    return [PureWindowsPath(script).name for script in meta.argv[:1]]
