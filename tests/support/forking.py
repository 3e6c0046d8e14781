"""Runs many small programs for the price of one import of torch, each in a forked child."""

import json
import textwrap

from fork_server import preloaded_python

DRIVER = """
import json, os, runpy, sys, torch, torch._dynamo, torchblame
{preamble}
with torchblame.profile("loads-the-observer"):
    pass
for name, options in json.loads(sys.argv[1]).items():
    if not os.fork():
        with torchblame.profile(name, **options):
            runpy.run_path(name + ".py", run_name="__main__")
        os._exit(0)
    assert os.wait()[1] == 0, name
"""


def record_each(project, programs, head="", preamble="", options=None):
    """Each program's recording is in the folder of its name. Returns what they all printed."""
    for name, source in programs.items():
        project.write(textwrap.dedent(head) + textwrap.dedent(source), f"{name}.py")
    project.write(DRIVER.format(preamble=preamble), "driver.py")
    wanted = {name: (options or {}).get(name, {}) for name in programs}
    return project.call(*preloaded_python(), "driver.py", json.dumps(wanted))
