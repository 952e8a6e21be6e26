"""Serves users' reward functions, tools and environments to preftune. preftune_bridge/service.py has the protocol.

It needs only the standard library, so it runs in whatever environment has the functions' own dependencies.
"""

import argparse
import faulthandler
import sys
from pathlib import Path


def main() -> None:
    # The bridge is installed with preftune, where it must leave no files. The user's modules are cached as usual.
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from preftune_bridge.channel import Channel
    from preftune_bridge.server import Server
    from preftune_bridge.service import Service

    sys.dont_write_bytecode = was_off
    sys.path[0] = str(Path.cwd())

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reward", metavar="PATH", action="append", default=[], help="a reward function")
    parser.add_argument("--tool", metavar="PATH", action="append", default=[], help="a tool")
    parser.add_argument("--environment", metavar="PATH", help="a factory of environments, or a dict of them")
    options = parser.parse_args()
    del sys.argv[1:]  # A user's module may parse the command line when it is imported.
    faulthandler.enable()
    Server(Channel(), Service(options.reward, options.tool, options.environment).handlers()).run()


if __name__ == "__main__":
    main()
