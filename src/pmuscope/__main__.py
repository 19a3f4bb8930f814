import sys

from pmuscope.cli.main import main

sys.exit(main())
