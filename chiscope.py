"""Makes this folder the package, so that `python -m chiscope` needs no installation."""

from pathlib import Path

__path__ = [str(Path(__file__).parent)]

if __name__ == "__main__":
    from chiscope.cli import main

    main()
