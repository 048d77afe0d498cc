import torch

from mindsd_kit.kernels import parts
from mindsd_kit.kernels.planning.probe import PROBE
from tests.support import oracle, plans
from tests.support.planning import INSTRUCTION_SETS, code_fixture

LEVELS = 3

code = code_fixture(*INSTRUCTION_SETS)


def test_each_level_is_attention_under_its_mask(code):
    for pick, dtype in code.cases(15, interpreted=4):
        q, k, v, plan = plans.random_problem(
            pick.randrange(10**6), dtype, sizes=(3, 40, 64, 256)[: 4 - code.is_interpreted]
        )
        q = q[:, :, :21]
        entry = torch.randint(LEVELS, (*q.shape[:3], plan.block_mask.shape[3]), dtype=torch.uint8)
        scale = 2 * q.shape[3] ** -0.5
        outputs = code(PROBE, q, k, v, entry, plan, LEVELS, scale)
        # Triton rounds weights and summaries to the inputs' type, as its attention kernels do.
        tolerance = 8 * oracle.TOLERANCE[dtype] if code.backend == "triton" and dtype != torch.float32 else 1e-4
        for level in range(LEVELS):
            keys = plan.key_order, plan.key_lengths, plan.summary_size
            expected = plans.expected_results(
                q, k, v, plans.BlockPlan(entry <= level, (1, plan.block_size[1]), None, *keys), scale
            )
            torch.testing.assert_close(outputs[:, :, :, level].double(), expected[0], rtol=tolerance, atol=tolerance)


def test_the_reference_reads_keys_in_slices_and_never_from_the_device(monkeypatch):
    q, k, v = oracle.random_qkv(q_len=9, k_len=300)
    entry = torch.randint(LEVELS, (1, 2, 9, 10), dtype=torch.uint8)
    plan = plans.BlockPlan(entry.bool(), (1, 32), key_lengths=torch.tensor([250]), summary_size=16)
    whole = PROBE.reference.run(q, k, v, entry, plan, LEVELS, 0.3)
    monkeypatch.setattr(parts, "elements_at_once", lambda device: 1000)
    torch.testing.assert_close(PROBE.reference.run(q, k, v, entry, plan, LEVELS, 0.3), whole)
    assert PROBE(*(x.to("meta") for x in (q, k, v, entry, plan)), LEVELS, 0.3).shape == whole.shape
