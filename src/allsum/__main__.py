import sys

from allsum.cli import main

sys.exit(main())
