import sys

from injflood.cli import main

sys.exit(main())
