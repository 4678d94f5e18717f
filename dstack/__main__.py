"""`python -m dstack` is the `dstack` command."""

from dstack.cli.commands import main

if __name__ == "__main__":
    main(prog_name="dstack")
