"""An audit's figures as words, the same on the command line and in the report."""

from hushfed.report.wording import count
from hushfed.runs.audit_record import Audit, Result, Setting

VERDICTS = {
    "leaks": "Leaks: at this spec's own settings, the coordinator learns about a client's rows.",
    "degraded": "Degraded: at this spec's own settings, these attacks did not beat a guess.",
    "untested": "Untested: no search for a client's rows was made at this spec's own settings.",
    "inconclusive": "Inconclusive: the attack failed its control, so its low scores mean nothing.",
}
ABLATIONS = {"batch": "batch size", "steps": "local steps", "cohort": "clients in the sum"}
PRIORS = {"none": "no prior", "smooth": "smoothness", "learnt": "learnt prior"}
ATTACKS = {"labels": "set of labels", "targets": "mean target", "span": "row was used (AUC)"}


def setting(case: Setting) -> str:
    return f"batch {case.batch:,}, {count(case.steps, 'step')}, cohort {case.cohort:,}"


def model(audit: Audit) -> str:
    rounds = audit.rounds
    return (
        "the model at its start" if rounds is None else f"the model after {count(rounds, 'round')}"
    )


def score(result: Result) -> str:
    return f"{result.score:.2f} ± {result.spread:.2f}"


def effort(result: Result) -> str:
    return f"{result.restarts} × {result.iterations:,}" if result.iterations else "closed form"


def findings(audit: Audit) -> list[str]:
    return [*audit.findings, *(audit.release.findings() if audit.release else ())]
