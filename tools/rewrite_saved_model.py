"""Usage: python tools/rewrite_saved_model.py SOURCE DESTINATION. The same as `graphfix rewrite`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parent.parent))  # runs from a checkout that is not installed
    from graphfix._cli import main

    main(["rewrite", *sys.argv[1:]])
