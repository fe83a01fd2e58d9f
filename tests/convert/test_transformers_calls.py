"""What can be asked of a converted model of transformers' besides a loss, and what is refused."""

import copy
import inspect
from functools import partial

import pytest
import torch
import transformers

import layers
import parallel_state as ps
from benchmarks.families import tiny_model
from tests import ranks
from tests.training.common import start

from .common import (
    assert_gradients,
    assert_trains_alike,
    gradients_of,
    language_step,
    text,
)

pytestmark = pytest.mark.slow
on_ranks = partial(ranks.on_ranks, fork=True, timeout=300)  # importing transformers takes seconds


@on_ranks(2)
def test_a_model_that_transformers_loaded_stays_converted_when_its_mode_changes(rank, tmp_path):
    """With kernels from the Hub, which are the default, each change resets modules' `forward`."""
    start(tp=2)
    tiny_model("qwen3_5_text").save_pretrained(tmp_path)
    torch.distributed.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.use_kernels
    assert_trains_alike(model, prepare=lambda model: model.train(), sequence_parallel=True)
    with pytest.raises(ps.LayoutError, match="kernels from the Hub"):
        model.set_use_kernels(True)


@on_ranks(2)
def test_a_loss_of_the_whole_logits_has_the_right_gradients(rank):
    def loss_of(output, _):
        return output.logits.log_softmax(-1)[..., 3].sum()

    for sizes in ({"tp": 2}, {"cp": 2}):
        start(**sizes)
        reference = tiny_model("gemma2")
        model = layers.data_parallel(layers.parallelize(copy.deepcopy(reference)))
        expected = loss_of(reference(text(13)), None)
        expected.backward()
        found = layers.Pipeline(model, loss_of, microbatches=1).step([text(13)], [None])
        torch.testing.assert_close(found.float(), expected.detach())
        assert_gradients(model, gradients_of(reference))
        assert model(text(), labels=text()).logits is None  # a part would pass for the whole
        loss, *_ = model(input_ids=text(), labels=text(), return_dict=False)
        assert loss.dim() == 0


@on_ranks(4)
def test_generate_gives_the_same_tokens(rank):
    for sizes in ({"tp": 4}, {"tp": 2, "ep": 2}, {"ep": 4}):
        context = start(**sizes)
        replica = context.layout.index(rank, "dp")
        for family in ("llama", "mixtral", "gpt_oss"):
            reference = tiny_model(family).eval()
            model = layers.parallelize(copy.deepcopy(reference), sequence_parallel=True)
            prompt = text(5, samples=2, seed=replica)
            greedy = {"max_new_tokens": 3 + 2 * replica, "do_sample": False}  # some finish early
            assert torch.equal(
                model.generate(prompt, **greedy), reference.generate(prompt, **greedy)
            )

            sampling = transformers.GenerationConfig(max_new_tokens=4, do_sample=True)
            torch.manual_seed(rank)
            found = [model.generate(prompt, sampling) for _ in range(2)]
            torch.manual_seed(context.members("tp")[0])
            assert all(torch.equal(one, reference.generate(prompt, sampling)) for one in found)


@on_ranks(2)
def test_what_would_be_wrong_is_refused_by_name(rank):
    def refuses(message, family, run=None, sequence_parallel=False, **config):
        with pytest.raises(ps.ParallelStateError, match=message):
            model = layers.parallelize(
                tiny_model(family, **config), sequence_parallel=sequence_parallel
            )
            run(model) if run else language_step(model, text())

    start(tp=2)
    refuses(r"act_fn.alpha_p.*replicated_with_grad_allreduce", "apertus")
    refuses(
        r"self_attn \(Starcoder2Attention\) calls dropout",
        "starcoder2",
        None,
        True,
        residual_dropout=0.1,
    )
    refuses(
        "output_hidden_states=True", "llama", lambda m: m(text(), output_hidden_states=True), True
    )
    refuses(
        "hidden_states=True", "llama", lambda m: m.model(text(), output_hidden_states=True), True
    )
    refuses("output_attentions=True", "llama", lambda m: m(text(), output_attentions=True))
    refuses("Llama4TextExperts", "llama4_text")
    refuses("resize_token_embeddings", "llama", lambda model: model.resize_token_embeddings(200))
    refuses("has 3 heads", "llama", num_attention_heads=3, num_key_value_heads=3, hidden_size=48)
    start(pp=2)
    refuses("generate.. cannot run under pp=2", "llama", lambda model: model.generate(text()))
    refuses("auxiliary loss", "mixtral", output_router_logits=True)
    start(ep=2)
    refuses(
        "auxiliary loss", "mixtral", lambda m: m(text(), labels=text(), output_router_logits=True)
    )
    start(cp=2)
    refuses("generate.. cannot run under cp=2", "llama", lambda model: model.generate(text()))
    refuses("linear_attention", "qwen3_next")
    refuses("calls dropout", "starcoder2", embedding_dropout=0.1)
    refuses("not a part of it", "llama", lambda model: model.model(text()))
    refuses("logits_to_keep", "llama", lambda model: model(text(), logits_to_keep=1))


@on_ranks(2)
def test_the_fixes_that_refusals_name_work(rank):
    start(tp=2)
    model = tiny_model("apertus").float()  # its activations are in bfloat16
    fix = {"model.layers.*.mlp.act_fn": "replicated_with_grad_allreduce"}
    assert_trains_alike(model, plan=model.config.base_model_tp_plan | fix)

    reference = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    model = layers.parallelize(copy.deepcopy(reference))
    for one in (reference, model):
        one(text(), labels=text()).loss.backward()
    assert_gradients(model, gradients_of(reference))


@on_ranks(2)
def test_it_keeps_its_class_names_and_signature_and_a_copy_is_independent(rank):
    def copy_and_spoil(original):
        copied = copy.deepcopy(original)
        for parameter in original.parameters():
            parameter.data.fill_(torch.nan)
        return copied

    for sizes in ({"tp": 2}, {"cp": 2}, {"pp": 2}, {"ep": 2}):
        start(**sizes)
        reference = tiny_model("gpt_oss")
        model = assert_trains_alike(
            copy.deepcopy(reference), prepare=copy_and_spoil, sequence_parallel=True
        )
        assert type(model) is type(reference)
        assert inspect.signature(model.forward) == inspect.signature(reference.forward)
        torch.testing.assert_close(layers.full_state_dict(model), dict(reference.state_dict()))
