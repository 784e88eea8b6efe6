import sys

from vllm_conformance.cli import main

sys.exit(main())
