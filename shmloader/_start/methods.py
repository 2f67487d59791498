"""How this system starts a worker."""

import sys

if sys.platform == "win32":
    from shmloader._start.windows import create_process, gains_from_template
else:
    from shmloader._start.posix import create_process, gains_from_template

__all__ = ["create_process", "gains_from_template"]
