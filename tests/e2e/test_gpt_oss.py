"""What the tests of every family leave out for gpt-oss."""

import pytest

from harness import steps_of, train, write_lines
from in_transformers import ROWS, load, tokens_of
from tiny_models import make_model

pytestmark = pytest.mark.peers


def test_the_balancing_loss_takes_the_softmax_over_all_experts_as_transformers_does(tmp_path):
    import torch

    base, text = make_model(tmp_path / "model", "gpt_oss"), ROWS[0]["prompt"] + ROWS[0]["chosen"]
    options = {"objective": "sft", "global_batch_size": 1, "max_steps": 1, "router_aux_loss_coef": 0.9}
    data = write_lines(tmp_path / "text.jsonl", [{"text": text}])
    train(tmp_path / "run", layout="1x2", model_name_or_path=base, dataset_name=data, **options)

    model, ids = load(base)[0].requires_grad_(True), tokens_of(base, text + "</s>")[None]
    model.router_aux_loss_coef = 0.9
    loss = model(ids, labels=ids, output_router_logits=True).loss
    loss.backward()
    (ours,) = steps_of(tmp_path / "run")
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert ours["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), rel=1e-4)
