"""The second call of a step is predicted from the first, and a prediction is accepted only if it is exact."""

import pytest
import torch

from mindsd_kit.parallel.lookahead import Pattern, copied, same


def calls(step):
    latents, shared = torch.full((2, 3), float(step)), {"scale": 0.5, "shapes": [(1, 2, 3)], "step": step}
    first = {0: latents, "text": torch.ones(4), "mask": None, "options": shared}
    return first, {0: latents.clone(), "text": torch.zeros(2), "mask": torch.ones(2), "options": shared, "extra": "x"}


def test_shared_arguments_follow_the_first_call_and_the_others_stay():
    pattern, (first, second) = Pattern.learn(*calls(0)), calls(1)
    assert list(pattern.constants) == ["text", "mask", "extra"]
    assert same(pattern.predict(first), second)
    assert not same(pattern.predict(first), calls(2)[1])
    assert pattern.predict({**first, 0: torch.zeros(2, 4)}) is None


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.ones(2), torch.ones(2).double()),
        (torch.ones(2), torch.ones(1, 2)),
        (torch.tensor(torch.nan), torch.tensor(torch.nan)),
        (1, True),
        ([1], (1,)),
        ({"a": 1}, {"b": 1}),
        (None, {}),
        (print, print),  # An object may have changed inside.
    ],
)
def test_near_misses_are_not_the_same(a, b):
    assert not same(a, b)


def test_a_copy_does_not_follow_changes_in_place():
    arguments = {"options": {"image": torch.ones(2)}}
    kept = copied(arguments)
    assert same(kept, arguments)
    arguments["options"]["image"].zero_()
    assert not same(kept, arguments)
