"""`python -m ksvd_denoise`."""

import sys

from ksvd_denoise.cli import main

sys.exit(main())
