"""What workers and bridges are started with."""

from ._startup import main

main()
