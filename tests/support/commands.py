"""Helps tests to build on a common command line."""

_REPEATABLE = ("--seed", "--lora", "--transformer", "--arg", "--only")


def last_flag_wins(arguments):
    """The words without those flags that a later one overrides, since the commands refuse a flag given twice."""
    groups = []
    for word in map(str, arguments):
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    repeatable = _REPEATABLE + ("--config",) * (groups[:1] == [["compare"]])
    names = [group[0].partition("=")[0] for group in groups]
    kept = (group for i, group in enumerate(groups) if names[i] in repeatable or names[i] not in names[i + 1 :])
    return [word for group in kept for word in group]
