"""Puts the bundle and the data into one page."""

import base64
import hashlib
import html
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec

from torchblame.report.output import replacing

Payload = dict[str, Any]

_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title} · torchblame</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript>This report needs JavaScript. {verdict}</noscript>
<div id="page"></div>
<script id="payload" type="application/json">{payload}</script>
<script>{script}</script>
<!-- The script above includes these libraries.

{licences}-->
</body>
</html>
"""


def document(payload: Payload) -> str:
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return _PAGE.format(
        # The browser itself then refuses every request, and any script but ours.
        policy=f"default-src 'none'; script-src 'sha256-{digest}'; "
        "style-src 'unsafe-inline'; img-src data:",
        title=html.escape(payload["title"]),
        verdict=html.escape(payload["verdict"]),
        style=_asset("page.css"),
        payload=encode(payload),
        script=script,
        licences=_asset("LICENSES.txt"),
    )


def encode(payload: Payload) -> str:
    """JSON with no `<`, so that no text in it can close the script element."""
    return msgspec.json.encode(payload).decode().replace("<", "\\u003c")


def write_document(page: str, path: Path) -> None:
    with replacing(path) as file:
        file.write(page.encode())


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")
