"""The ``tapegraph`` command. Each module of ``commands`` holds one subcommand, under the name ``command``."""

import errno
import importlib
import pkgutil
import warnings
from typing import Any

import click

from tapegraph.cli import commands
from tapegraph.cli.output import encode_any_name, note, printable_lines
from tapegraph.opcodes.errors import TapeError


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Without the line of our source, which tells a user of the command nothing."""
    note(f"warning: {message}")


class _Commands(click.Group):
    """Imports only the subcommand that is asked for, and turns a user's mistake into a short message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (module := self._modules().get(cmd_name)) is None:
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{module}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except MemoryError as error:
            raise click.ClickException(f"out of memory: {error}".removesuffix(": ")) from None
        except (TapeError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # Click ends quietly when a reader such as `head` has seen enough.
            raise click.ClickException(printable_lines(str(error))) from None

    @staticmethod
    def _modules() -> dict[str, str]:
        # `import` is a keyword, so its module is `import_`.
        return {module.name.removesuffix("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}


@click.group("tapegraph", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tapegraph")
def main() -> None:
    """Run, train and examine tapes: neural networks recorded as files."""
    encode_any_name()
