"""`python -m oxide.codegen.cli` is the `oxide` command."""

import sys

from oxide.codegen.cli import main

sys.exit(main())
