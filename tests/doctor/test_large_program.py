"""One fault at a time, planted in a healthy program of a few hundred lines."""

import pytest

from tests.doctor.scripts import CASES, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FAULTS = {
    "detached_pooling": ("cut-graph", "self.image_projection(pooled)", "self.image_projection(pooled).data"),
    "scale_as_a_float": ("cut-graph", "self.log_scale.exp(),", "self.log_scale.exp().item(),"),
    "commitment_detached": ("dead-term", "commit = F.mse_loss(x, codes)", "commit = F.mse_loss(x.detach(), codes)"),
    "softmax_over_one_key": (
        "zero-gradient",
        "self.out((weights @ v)",
        "self.out((weights[..., None].softmax(-1)[..., 0] @ v)",
    ),
    "blocks_in_a_list": (
        "never-updated",
        "nn.ModuleList([Residual(config.width) for _ in range(2)])",
        "[Residual(config.width) for _ in range(2)]",
    ),
    "position_as_a_plain_tensor": (
        "never-updated",
        "nn.Parameter(torch.randn(1, 16, config.width) * 0.02)",
        "torch.zeros(1, 16, config.width, requires_grad=True)",
    ),
    "vectors_left_out": (
        "never-updated",
        '[{"params": matrices}, {"params": vectors, "weight_decay": 0}]',
        '[{"params": matrices}, {"params": vectors[:0]}]',
    ),
    "freeze_by_attribute": (
        "not-frozen",
        "self.model.vision.requires_grad_(False)",
        "self.model.vision.requires_grad = False",
    ),
    "residual_added_in_place": ("overwritten", "x = x + self.cross(", "x += self.cross("),
    "log_keeps_tensors": ("growing-graph", "append(float(value))", "append(value)"),
    "attention_maps_kept": (
        "growing-graph",
        "self.last_weights = weights",
        "self.__dict__.setdefault('maps', []).append(weights)",
    ),
    "usage_keeps_its_graph": (
        "growing-graph",
        "self.usage.mul_(0.9).add_(chosen.sum(0), alpha=0.1)",
        "self.error = getattr(self, 'error', 0) * 0.9 + distances.min(1).values.mean()",
    ),
    "count_not_squeezed": (
        "broadcast-loss",
        '(out["count"] - batch["count"])',
        '(out["count"] - batch["count"].unsqueeze(1))',
    ),
    "cleared_at_each_batch": (
        "wiped-gradient",
        "            self.log.add(losses)",
        "            self.optimizer.zero_grad()",
    ),
    "cleared_before_the_step": (
        "wiped-gradient",
        'self.log.add({"norm": nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)})',
        "self.model.zero_grad()",
    ),
    "generator_loss_detached": (
        "cut-graph",
        "(-critic(words).mean()).backward()",
        "(-critic(words.detach()).mean()).backward()",
    ),
    "total_rewrapped": (
        "cut-graph",
        "total = sum(self.config.weights[name] * loss for name, loss in losses.items())",
        "total = torch.tensor(list(losses.values()), requires_grad=True).sum()",
    ),
    "root_of_zero": ("non-finite", ".mean().add(1e-8).sqrt()", ".clamp(max=0).mul(out['count']).sqrt().mean()"),
    "evaluation_with_gradients": (
        "growing-graph",
        "with torch.inference_mode():\n            for batch in self.test_data:\n                total +=",
        "if True:\n            for batch in self.test_data:\n                total +=",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_gives_one_finding_at_its_line(fault, tmp_path):
    kind, right, wrong = FAULTS[fault]
    before, after = (CASES / "healthy/captioner.py").read_text().split(right)
    script = tmp_path / "captioner.py"
    script.write_text(before + wrong + after)
    report, _, _ = run(script)
    assert [(finding.kind, finding.line) for finding in report.findings] == [(kind, (before + wrong).count("\n") + 1)]
    assert not report.unseen
