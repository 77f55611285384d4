"""`python -m pymoe`."""

import sys

from pymoe.cli.main import main

sys.exit(main())
