import sys

from injflood.demo import main

sys.exit(main(sys.argv[1:]))
