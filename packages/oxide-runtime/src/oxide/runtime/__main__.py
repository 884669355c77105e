"""`python -m oxide.runtime` is `oxide doctor` for a machine with no compiler."""

import sys

from oxide.runtime.doctor import main

if __name__ == "__main__":
    sys.exit(main())
