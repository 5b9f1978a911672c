"""Trains, evaluates and samples: `python main.py --help`."""

from vdm.cli import run

if __name__ == "__main__":
    run()
