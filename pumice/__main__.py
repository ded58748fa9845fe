import sys

from pumice.cli import main

sys.exit(main())
