"""report.html: one file that makes no request."""

import jinja2

from hushfed.errors import RunError, first_line
from hushfed.report import commands, promises
from hushfed.report.audit import audit_section
from hushfed.report.checklist import checklist
from hushfed.report.curves import curves
from hushfed.report.evidence import Books, read_copy, read_evidence
from hushfed.report.remedy_lines import remedy_lines
from hushfed.report.rendering import render
from hushfed.report.tables import tables
from hushfed.report.tiles import model_in_words, tiles
from hushfed.runs.folder import RunFolder, write_atomically
from hushfed.runs.verification import Verification, verify
from hushfed.spec.loading import dump_spec


def write_report(folder: RunFolder) -> Verification:
    """The page gives the verdict that is returned, and no figure at all if the check failed."""
    check = verify(folder.path)
    try:
        page = (_published_page if folder.is_published else _page)(folder, check)
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        raise RunError(
            f"{folder.summary.name} or {folder.rounds.name} is not as the run wrote it "
            f"({first_line(error)}). Restore it."
        ) from error
    write_atomically(folder.report, page.encode())
    return check


def _published_page(folder: RunFolder, check: Verification) -> str:
    """From the copy alone, so it can show nothing that the copy does not hold."""
    copy = read_copy(folder, check)
    return _render("published.html", copy, model=model_in_words(copy.spec))


def _page(folder: RunFolder, check: Verification) -> str:
    run = read_evidence(folder, check)
    if run.failed:
        return _render("report.html", run, checklist=checklist(run))
    ledger = run.spec.privacy and run.spec.privacy.ledger
    return _render(
        "report.html",
        run,
        checklist=checklist(run),
        summary=run.summary,
        tiles=tiles(run),
        tables=tables(run),
        curves=curves(run),
        remedies=list(remedy_lines(run.summary.remedies)),
        show_ledger=ledger and commands.show_budget(ledger),
        audit=audit_section(run.audit) if run.audit else None,
    )


def _render(template: str, books: Books, **values: object) -> str:
    return render(
        template,
        run=books,
        spec=books.spec,
        spec_text=dump_spec(books.spec),
        check=books.check,
        privacy=books.privacy,
        commitments=promises.commitments(books),
        observers=list(promises.observers(books)),
        limits=list(promises.limits(books)),
        **values,
    )
