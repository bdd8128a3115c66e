"""The audit as a section of a run's report, and as a page of its own."""

from markupsafe import Markup

from hushfed.runs.audit_record import Audit, audit_file
from hushfed.runs.folder import RunFolder
from hushfed.runs.records import read_record


def audit_section(folder: RunFolder) -> Markup:
    """Empty unless the folder holds an audit."""
    if not audit_file(folder).exists():
        return Markup()
    audit = read_record(audit_file(folder), Audit)
    return Markup("<h2>Audit</h2>") + Markup().join(map(Markup("<p>{}</p>").format, audit.findings))
