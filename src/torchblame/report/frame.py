"""A page inside a notebook. Light, since the training process shows one too."""

import html


def framed(page: str) -> str:
    """The sandbox keeps the page and the notebook from touching each other."""
    # IPython warns about HTML that starts with an iframe.
    return (
        '<div><iframe title="torchblame report" sandbox="allow-scripts" '
        'style="width: 100%; height: 720px; border: 0" '
        f'srcdoc="{html.escape(page)}"></iframe></div>'
    )
