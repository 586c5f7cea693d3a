import sys

from ding_llm.cli import main

sys.exit(main())
