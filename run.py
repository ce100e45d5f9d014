#!/usr/bin/env python3
"""Runs earmesh from a checkout, setting up `.venv` first where that is needed.

python3 run.py demo          or any other earmesh command, with its options
python3 run.py test [ARGS]   the tests; arguments go to pytest
python3 run.py lint          ruff, mypy and the import boundaries
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def install(extra: str) -> None:
    """Install the pinned libraries, unless nothing has changed since the last time."""
    wanted = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    stamp = VENV / f"earmesh-{extra}.stamp"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing earmesh[{extra}] into {VENV}", file=sys.stderr)
    if not (BIN / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip = [BIN / "python", "-m", "pip", "install", "-q", "-c", "constraints.txt"]
    subprocess.run([*pip, "-e", f".[{extra}]"], cwd=ROOT, stdout=sys.stderr, check=True)
    stamp.write_bytes(wanted)


def main(task: str = "--help", *arguments: str) -> None:
    install({"test": "dev", "lint": "dev", "bench": "peers"}.get(task, "all"))
    if task == "lint":
        for tool, *words in LINTERS:
            subprocess.run([BIN / tool, *words], cwd=ROOT, check=True)
    elif task == "test":
        subprocess.run([BIN / "python", "-m", "pytest", "-n2", *arguments], cwd=ROOT, check=True)
    else:
        os.execv(BIN / "earmesh", ["earmesh", task, *arguments])


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - this script may be started by any Python
        sys.exit("earmesh needs Python 3.11 or later")
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
