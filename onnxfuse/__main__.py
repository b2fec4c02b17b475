import sys

from onnxfuse._cli import main

if __name__ == "__main__":
    sys.exit(main())
