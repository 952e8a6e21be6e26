"""Serves users' Python functions to preftune, which runs `python3 run_preftune_bridge.py SERVICE ARGUMENT...`.

It needs only the standard library, so it runs in whatever environment has the functions' own dependencies.
"""

import faulthandler
import sys
from pathlib import Path


def main() -> None:
    # The bridge is installed with preftune, where it must leave no files. The user's modules are cached as usual.
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from preftune_bridge import rewards
    from preftune_bridge.channel import Channel

    sys.dont_write_bytecode = was_off
    sys.path[0] = str(Path.cwd())

    services = {"rewards": rewards.serve}
    if len(sys.argv) < 2 or sys.argv[1] not in services:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(services)} DOTTED.PATH...")
    service, *arguments = sys.argv[1:]
    del sys.argv[1:]  # A user's module may parse the command line when it is imported.
    faulthandler.enable()
    services[service](Channel(), arguments)


if __name__ == "__main__":
    main()
