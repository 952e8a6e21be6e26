"""Sends a run's logs to W&B or MLflow while preftune writes them. preftune_bridge/tracking.py has the protocol."""

import argparse
import signal
import sys
from pathlib import Path


def main() -> None:
    # A scheduler's SIGTERM reaches every process of a job, and this one must stay to close the run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from preftune_bridge.channel import Channel
    from preftune_bridge.trackers import TRACKERS
    from preftune_bridge.tracking import track

    sys.dont_write_bytecode = False
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracker", choices=TRACKERS)
    track(Channel(), parser.parse_args().tracker)


if __name__ == "__main__":
    main()
