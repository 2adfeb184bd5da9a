"""The points of a learning curve, which only a simulation sees."""

import torch
from torch import Tensor

from fedkin.core import PerSite, Site, Weights
from fedkin.core.state import Values
from fedkin.runs.scores import percent
from fedkin.site.runtime import SiteRuntime
from fedkin.tasks import TASKS


def curve_point(runtime: SiteRuntime, handout: Weights | PerSite, round: int) -> Values:
    """The pooled accuracy of the models that the sites would have if training ended now."""
    if not TASKS[runtime.stage.inputs.task].has_classes:
        return {}
    counts = {"test": [0, 0], "validation": [0, 0]}
    held_out = runtime.loader.data.held_out
    for site in runtime.private.rows:
        parts = [part for part in counts if len(held_out[part][site])]
        models = [runtime.personal(site, handout, round)] if parts else []
        for part in parts:
            labels, right = right_answers(runtime.batch_of([site], round, True), models, part)
            counts[part][0] += int(right.sum())
            counts[part][1] += len(labels)
    everywhere = runtime.processes.exchange(counts, runtime.device)

    def pooled(part: str) -> float | None:
        return percent(*(sum(each[part][at] for each in everywhere) for at in (0, 1)))

    return {"accuracy": pooled("test"), "validation_accuracy": pooled("validation")}


def right_answers(site: Site, models: list[Weights], part: str) -> tuple[Tensor, Tensor]:
    """One site's held-out labels, and whether each model gets each right: [models, examples]."""
    labels = [site.sizes[:0]]
    answers = [site.sizes.new_zeros(len(models), 0)]
    for batch in site.held_out(part):
        logits = torch.cat([site.forward(model, batch.inputs, training=False) for model in models])
        labels.append(batch.labels[0])
        answers.append(logits.argmax(2))
    truth = torch.cat(labels)
    return truth, torch.cat(answers, 1) == truth
