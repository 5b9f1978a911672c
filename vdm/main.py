"""`python -m vdm.main`, the way google-research/vdm is started."""

from vdm.cli import run

if __name__ == "__main__":
    run()
