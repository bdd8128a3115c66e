"""report.html: one file that makes no request."""

import jinja2

from hushfed.errors import RunError, first_line
from hushfed.report import commands, promises
from hushfed.report.audit import audit_section
from hushfed.report.checklist import checklist
from hushfed.report.curves import curves
from hushfed.report.evidence import Records, read_copy, read_evidence
from hushfed.report.released import released
from hushfed.report.rendering import render
from hushfed.report.tables import tables
from hushfed.report.tiles import published_tiles, tiles
from hushfed.report.wording import extension_lines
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
    shown = {"tiles": published_tiles(copy), "released": released(copy)} if copy.privacy else {}
    return _render("published.html", copy, **shown)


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
        released=released(run),
        extensions=list(extension_lines(run.summary.remedies)),
        show_ledger=ledger and commands.show_budget(ledger),
        audit=audit_section(run.audit) if run.audit else None,
    )


def _render(template: str, records: Records, **values: object) -> str:
    return render(
        template,
        run=records,
        spec=records.spec,
        spec_text=dump_spec(records.spec),
        check=records.check,
        privacy=records.privacy,
        commitments=promises.commitments(records),
        observers=list(promises.observers(records)),
        limits=list(promises.limits(records)),
        **values,
    )
