"""Launchers run this file by path under `python -I`, where the package may not be importable."""

import os
import sys

if __name__ == "__main__":
    site = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if site not in sys.path:
        sys.path.append(site)

    from spwn_env.cli import main

    sys.exit(main())
