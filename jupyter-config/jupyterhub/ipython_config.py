"""nbmem for every user of an image. It goes in /etc/ipython/, or in etc/ipython/ of the environment."""

import importlib.util

c = get_config()  # noqa: F821  (IPython provides it)

# The image may hold other environments, without nbmem.
if importlib.util.find_spec("nbmem"):
    c.InteractiveShellApp.extensions.append("nbmem")

    # At its memory limit a whole pod can be killed, server included. The guard stops the cell first.
    # It runs one small extra process for each kernel.
    c.InteractiveShellApp.exec_lines.append("%memguard 95%")

    # Where the front end has no anywidget, charts can be pictures instead.
    # c.NbMem.display = "static"
