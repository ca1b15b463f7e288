"""The `squeezr` entry point.

Scripts and shell prompts call `status` and `statusline` often, and both run in less time than Typer takes to import,
so they bypass it.
"""

import sys
from contextlib import suppress

from squeezr_addons.errors import SqueezrError


def main() -> None:
    if sys.argv[1:] in (["status"], ["status", "--json"]):
        from squeezr_addons.cli.status import print_status

        with suppress(SqueezrError):  # the Typer command below reports the error
            sys.exit(print_status(as_json="--json" in sys.argv))
    if sys.argv[1:] == ["statusline"]:
        from squeezr_addons.cli.status import print_statusline

        print_statusline()
        sys.exit()
    from squeezr_addons.cli.main import run_cli

    run_cli()


if __name__ == "__main__":
    main()
