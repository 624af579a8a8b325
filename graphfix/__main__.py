"""`python -m graphfix` is the graphfix command."""

from graphfix._cli import main

main()
