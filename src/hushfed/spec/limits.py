"""How large a job a spec may ask for. It takes no torch, so a command refuses at once."""

import math
from itertools import pairwise

from hushfed.errors import ModelError
from hushfed.spec.facts import Facts, Rule
from hushfed.spec.schema import Model, Spec

MAX_LAYERS, MAX_HIDDEN_WEIGHTS = 100, 50_000_000
MAX_EPOCHS = 10_000


def _too_many(facts: Facts, *epochs: int | None) -> bool:
    return not facts.resumes_format_1 and any((count or 0) > MAX_EPOCHS for count in epochs)


def _personal_epochs(spec: Spec) -> tuple[int | None, ...]:
    return (own.epochs, own.alone_epochs) if (own := spec.personalisation) else ()


LIMIT_RULES: tuple[Rule, ...] = (
    Rule(
        code="too-many-local-epochs",
        applies=lambda spec, facts: _too_many(facts, spec.training.local_epochs),
        why=f"training.local_epochs is over the limit of {MAX_EPOCHS:,}.",
        fix="Lower it, and raise training.rounds.",
    ),
    Rule(
        code="too-many-personal-epochs",
        applies=lambda spec, facts: _too_many(facts, *_personal_epochs(spec)),
        why="personalisation.epochs or personalisation.alone_epochs is over the limit of "
        f"{MAX_EPOCHS:,}.",
        fix="Lower it.",
    ),
)


def require_trainable_size(options: Model) -> None:
    """Training takes several copies of the weights. A stored model of any size still predicts."""
    widths = () if options.factory else options.hidden or ()
    if len(widths) > MAX_LAYERS or sum(map(math.prod, pairwise(widths))) > MAX_HIDDEN_WEIGHTS:
        raise ModelError(
            f"This model is over the limit for built-in ones: {MAX_LAYERS} layers, with "
            f"{MAX_HIDDEN_WEIGHTS:,} weights between them. Lower model.hidden, or give the model "
            "as model.factory."
        )
