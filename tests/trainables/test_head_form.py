import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.jobs import make_job, padded_batch
from trainables.forward.head_form import HeadForm, head_form
from trainables.forward.micro_batches import MicroBatch
from trainables.forward.paths import forward_for


@pytest.mark.parametrize(
    ("architecture", "form"),
    [("llama", HeadForm()), ("cohere", HeadForm(0.25)), ("gemma2", HeadForm(1, 0.5))],
)
def test_the_scale_and_cap_are_those_of_the_configuration(tiny_model, architecture, form):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(architecture).path).train()
    assert head_form(model, torch.float32) == pytest.approx(form)
    assert model.training


@pytest.mark.parametrize("is_odd", [False, True])
def test_a_model_that_does_more_to_its_logits_makes_them_itself(tiny_model, tmp_path, is_odd):
    source, widths = tiny_model("cohere"), []
    model = AutoModelForCausalLM.from_pretrained(source.path)

    def forbid_a_token(_, args, output):
        output.logits = output.logits.index_fill(-1, torch.tensor([7]), -30)

    if is_odd:
        model.register_forward_hook(forbid_a_token)
    rows = list(make_job(source, tmp_path).open_data().scoring("eval", 64))
    batch = padded_batch(rows)
    logits = model(**batch).logits[:, :-1].flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten(), reduction="sum")
    forward = forward_for(model, torch.float32)
    model.lm_head.register_forward_hook(lambda _, args, output: widths.append(output.shape[:2].numel()))
    torch.testing.assert_close(forward.summed_loss(MicroBatch.of(rows, model.device)), expected)
    assert (forward.head is None, widths == [1]) == (is_odd, not is_odd)
