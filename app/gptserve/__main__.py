"""`python -m gptserve`."""

from gptserve.cli import main

main()
