"""The command line. Each command imports what it needs when it runs, so `--help` is instant."""

import gc
import os
import sys
import traceback
from typing import Annotated

import typer

from hushfed.cli import (
    audit,
    budget,
    compare,
    demo,
    enrol,
    helper,
    init,
    join,
    plan,
    predict,
    publish,
    report,
    rewind,
    schema,
    serve,
    simulate,
    sweep,
    verify,
)
from hushfed.cli.memory import OUT_OF_MEMORY, is_out_of_memory, spare_address_space
from hushfed.cli.output import BAD_INPUT, FAILED, INTERRUPTED, fail, printable
from hushfed.errors import HushfedError, InputError, first_line

BROKEN_PIPE = 141  # As a shell reports SIGPIPE.

app = typer.Typer(
    help="Privacy-preserving federated learning on PyTorch.\n\nStart with: hushfed demo --out demo",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    init.init,
    plan.plan,
    simulate.simulate,
    compare.compare,
    sweep.sweep,
    audit.audit,
    serve.serve,
    enrol.enrol,
    join.join,
    helper.helper,
    predict.predict,
    rewind.rewind,
    verify.verify,
    report.report,
    publish.publish,
    schema.schema,
):
    # Stated, since the default is cut off at the terminal's edge.
    app.command(short_help=(command.__doc__ or "").partition("\n\n")[0])(command)
app.add_typer(budget.app, name="budget")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"hushfed {version('hushfed')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if os.environ.get("_HUSHFED_COMPLETE"):  # The shell asks what could come next.
        app(prog_name="hushfed")
    gc.set_threshold(50_000)  # At the default, collecting takes a tenth of torch's long import.
    spare_address_space()
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """The exit status: 0 done, 1 a run or a check failed, 2 bad input, 130 interrupted."""
    as_json = "--json" in arguments
    try:
        # Not app(), which turns Ctrl-C into a silent exit, with no JSON.
        program = typer.main.get_command(app)
        with program.make_context("hushfed", list(arguments) or ["--help"]) as context:
            status = program.invoke(context) or 0
            sys.stdout.flush()
            return status
    except typer.Exit as done:
        return done.exit_code
    except typer.TyperException as error:
        return fail(_misuse(error), BAD_INPUT, as_json)
    except HushfedError as error:
        if is_out_of_memory(error):  # It quotes the failure, and blames the model for it.
            return fail(OUT_OF_MEMORY, FAILED, as_json)
        return fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED, as_json)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except OSError as error:
        return fail(f"{error}. Check the path, its permissions and the disk.", FAILED, as_json)
    except (KeyboardInterrupt, typer.Abort):
        return fail("Interrupted.", INTERRUPTED, as_json)
    except Exception as error:
        if is_out_of_memory(error):
            return fail(OUT_OF_MEMORY, FAILED, as_json)
        # A fault in the user's code or in ours: here the traceback is what helps.
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        return fail(f"{first_line(error)}. The traceback shows where.", FAILED, as_json)


def _misuse(error: typer.TyperException) -> str:
    message = error.format_message()
    stop = "" if message.endswith((".", "?")) else "."
    command = getattr(getattr(error, "ctx", None), "command_path", "hushfed")
    return f"{message}{stop} See `{command} --help`."
