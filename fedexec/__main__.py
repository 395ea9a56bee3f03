import sys

from fedexec.cli.main import main

sys.exit(main())
