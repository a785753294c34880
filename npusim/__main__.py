"""`python -m npusim` is the `npusim` command."""

from npusim.cli import main

if __name__ == "__main__":
    main()
