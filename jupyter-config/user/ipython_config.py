"""nbmem for one user. Append this to ~/.ipython/profile_default/ipython_config.py."""

import importlib.util

c = get_config()  # noqa: F821  (IPython provides it)

# Kernels of your other environments read this file too, and may not have nbmem.
if importlib.util.find_spec("nbmem"):
    # Check loaders before their workers start, explain known errors, and report a kernel that died.
    c.InteractiveShellApp.extensions.append("nbmem")

    # Track every cell. Remove this line to track only when you ask.
    c.InteractiveShellApp.exec_lines.append("%memtrack on")

    # Print a cell's line only when this much memory moved. `%config NbMem` lists all the settings.
    c.NbMem.quiet_bytes = "8MiB"

    # Rules that you never want to hear from.
    # c.NbMem.ignore = ["input-bound"]
