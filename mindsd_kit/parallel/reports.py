"""One report for all the ranks that have shared a generation."""

import dataclasses
from collections import Counter

from mindsd_kit.parallel.groups import RankGroups
from mindsd_kit.sparse.report import Report, combine_ranks


def gather_report(report: Report, ranks: RankGroups) -> Report:
    """A collective."""
    count = 1
    for group, combine in ((ranks.sequence, combine_ranks), (ranks.guidance, _combine_branches)):
        if group is not None:
            report, count = combine(group.gather_objects(report)), count * group.size
    notes = (note for note in report.notes if not note.startswith("covers "))
    return dataclasses.replace(report, notes=(*notes, f"covers {count} ranks"))


def _combine_branches(reports: list[Report]) -> Report:
    """Each guidance branch has made calls of its own, so theirs add up."""
    both, computed = combine_ranks(reports), {step for report in reports for step in report.computed_steps}
    if both.config.cache is not None and both.config.cache.method == "first_block":  # `replay` sees both branches.
        skipped = sum(report.passes_asked - report.passes_run for report in reports)
        calls = sum(report._cached_calls for report in reports)
        both = dataclasses.replace(both, passes_run=both.passes_asked - skipped, _cached_calls=calls)
    return dataclasses.replace(
        both,
        sparse_calls=sum(report.sparse_calls for report in reports),
        dense_calls=dict(sum((Counter(report.dense_calls) for report in reports), Counter())),
        computed_steps=tuple(sorted(computed)),
        cached_steps=tuple(step for step in both.cached_steps if step not in computed),
    )
