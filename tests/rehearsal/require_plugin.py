"""Exits with a message unless the named package is importable."""

import sys
from importlib.util import find_spec

if not find_spec(sys.argv[1]):
    sys.exit(f"This rehearsal needs {sys.argv[1]} beside tox, and none is importable. See docs/development.md.")
