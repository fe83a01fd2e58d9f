"""`parallelize` on transformers' models, beside the unconverted ones."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers

import fp8
import layers
import parallel_state as ps
from benchmarks.convert_sweep import compare
from benchmarks.families import tiny_model
from layers._convert import is_fused
from tests import ranks
from tests.training.common import alone, start, whole_gradients

from .common import (
    assert_gradients,
    assert_trains_alike,
    collectives_of,
    gradients_of,
    language_step,
    text,
)

pytestmark = pytest.mark.slow
on_ranks = partial(ranks.on_ranks, fork=True, timeout=300)  # importing transformers takes seconds

DENSE = "llama qwen3 gemma2 gemma3_text phi3 olmo2 gpt_neox cohere granite starcoder2"
MIXTURES = "mixtral qwen2_moe deepseek_v3 gpt_oss"


@pytest.mark.parametrize(
    ("world", "sizes", "split", "families"),
    [
        (2, {"tp": 2}, False, f"{DENSE} {MIXTURES} qwen3_next"),
        (2, {"tp": 2}, True, f"{DENSE} {MIXTURES} qwen3_next longcat_flash"),
        (2, {"pp": 2}, False, f"{DENSE} {MIXTURES} qwen3_next"),
        (2, {"cp": 2}, False, f"{DENSE} {MIXTURES} afmoe gemma3"),
        (2, {"ep": 2}, False, f"{MIXTURES} qwen3_moe glm4_moe"),
        (4, {"tp": 4}, True, "llama qwen3 gpt_oss"),  # with fewer KV heads than ranks
        (4, {"tp": 2, "pp": 2}, True, "gemma2 deepseek_v3"),
        (4, {"tp": 2, "cp": 2, "ep": 2}, True, "llama gpt_oss qwen2_moe"),
        (4, {"cp": 2, "pp": 2, "ep": 2}, False, "mixtral gpt_oss"),
        (4, {"tp": 2, "ep": 4, "etp": 1}, False, "qwen3_moe"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_the_loss_and_every_gradient_match(world, sizes, split, families):
    @on_ranks(world)
    def check(rank):
        start(**sizes)
        for family in families.split():
            outcome = compare(family, split)
            assert outcome.matches, (family, outcome)

    check()


@on_ranks(2)
def test_any_length_trains_with_gradient_checkpointing(rank):
    def recompute(use_reentrant, model):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})

    for sizes in ({"tp": 2}, {"cp": 2}, {"pp": 2}, {"ep": 2}):
        start(**sizes)
        for use_reentrant in (False, True):
            prepare = partial(recompute, use_reentrant)
            assert_trains_alike(
                tiny_model("qwen3_moe"), length=13, prepare=prepare, sequence_parallel=True
            )


@on_ranks(4)
def test_gpt2_trains_by_a_plan_of_the_users(rank):
    """Its linear layers store their weights transposed."""
    plan = {"h.*.mlp.c_fc": "colwise", "h.*.mlp.c_proj": "rowwise"}
    plan |= {"h.*.attn.c_attn": "colwise_gather_output", "h.*.attn.c_proj": "rowwise_split_input"}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=131, n_embd=32, n_layer=2, n_head=4, **rates)
    for sizes, split in (({"tp": 4}, False), ({"tp": 2, "pp": 2}, True)):
        start(**sizes)
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config)
        assert_trains_alike(model, plan=plan, sequence_parallel=split)
        assert model.transformer.h[rank // 2].mlp.c_fc.weight.shape == (32, 128 // sizes["tp"])


@on_ranks(4)
def test_fsdp_takes_it_with_experts(rank):
    for sizes in ({"tp": 2, "ep": 2}, {"pp": 2, "ep": 2}, {"cp": 2}):
        start(**sizes)
        model = tiny_model("qwen2_moe", tie_word_embeddings=True)
        assert_trains_alike(model, wrap={"fsdp": True}, sequence_parallel=True)


@on_ranks(2)
def test_context_parallelism_keeps_packed_documents_and_long_rotary_scales(rank):
    start(cp=2)
    same = torch.cat([torch.arange(5), torch.arange(10)]).expand(8, -1)
    different = same.clone()
    different[1::2] = torch.cat([torch.arange(11), torch.arange(4)])
    for position_ids in (same, different):
        assert_trains_alike(tiny_model("mistral"), length=15, inputs={"position_ids": position_ids})
    model = tiny_model("llama")
    expected = model(text(15), position_ids=same[:1], use_cache=False).logits
    found = layers.parallelize(model)(text(15), position_ids=same[:1]).logits
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)

    # Only the first rank holds a position past the original length.
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 14}
    model = tiny_model("llama", rope_parameters=rope | factors, max_position_embeddings=28)
    assert_trains_alike(model)


def with_lora(family, **options):
    model = tiny_model(family)
    torch.manual_seed(0)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options  # none is zero
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))


@on_ranks(4)
def test_lora_trains_and_merges(rank):
    for sizes, split in (
        ({"tp": 4}, False),
        ({"tp": 2, "pp": 2}, True),
        ({"tp": 2, "cp": 2}, True),
    ):
        start(**sizes)
        for family in ("llama", "phi3"):
            assert_trains_alike(with_lora(family), sequence_parallel=split)
    start(tp=4)
    merged = layers.parallelize(with_lora("llama")).merge_and_unload()
    expected = with_lora("llama").merge_and_unload()
    torch.testing.assert_close(layers.full_state_dict(merged), dict(expected.state_dict()))
    with pytest.raises(ps.LayoutError, match="q_proj has an adapter other than plain LoRA"):
        layers.parallelize(with_lora("llama", use_dora=True))


@on_ranks(2)
def test_an_adapter_may_be_off_in_some_passes_and_may_be_on_the_embedding(rank):
    start(tp=2)
    reference = with_lora("llama")
    model = layers.parallelize(with_lora("llama"), sequence_parallel=True)
    for one in (reference, model):  # as in DPO
        with torch.no_grad(), one.disable_adapter():
            before = one(text(13)).logits
        (one(text(13)).logits - before).square().mean().backward()
    assert_gradients(model, gradients_of(reference))
    for sizes in ({"pp": 2}, {"cp": 2}):
        start(**sizes)
        assert_trains_alike(with_lora("llama", target_modules=["q_proj", "embed_tokens"]))
    assert_trains_alike(with_lora("llama", modules_to_save=["embed_tokens"]))


@on_ranks(2)
def test_dropout_drops_what_one_process_would(rank):
    def gradients(build):
        model = layers.data_parallel(layers.parallelize(build().train(), sequence_parallel=True))
        loss = language_step(model, text(), step=1)
        assert loss != language_step(model, text(), step=2)
        return loss, whole_gradients(model)

    builders = (
        partial(tiny_model, "gpt_neox", attention_dropout=0.2, hidden_dropout=0.1),
        partial(tiny_model, "gemma2", attention_dropout=0.2),
        partial(with_lora, "llama", lora_dropout=0.2),
    )
    for sizes in ({"tp": 2}, {"cp": 2}, {"pp": 2}, {}):
        start(**sizes)
        for build in builders:
            torch.testing.assert_close(
                gradients(build), alone(gradients, build), rtol=1e-3, atol=1e-4
            )


def test_attention_for_dropout_is_the_models_own_without_it():
    for family in ("mistral", "gemma2", "gpt_oss"):
        reference = tiny_model(family, attention_dropout=0.2).eval()
        model = copy.deepcopy(reference)
        model.config = shared = reference.config
        before = shared._attn_implementation
        layers.parallelize(model)
        assert shared._attn_implementation == before
        mask = (torch.arange(16) < torch.arange(9, 17)[:, None]).long()
        for inputs in ({}, {"attention_mask": mask}):
            found, expected = (one(text(), **inputs).logits[mask > 0] for one in (model, reference))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_a_llama_step_makes_no_more_collectives_than_our_own_layers(rank):
    start(tp=2)
    for split in (False, True):
        llama = layers.parallelize(tiny_model("llama"), sequence_parallel=split)
        assert is_fused(llama.model.layers[0].mlp.up_proj)
        gpt = layers.GPT(131, 64, 4, 4, sequence_parallel=split)
        ids = text()

        def theirs(llama=llama, ids=ids):
            llama(ids, labels=ids).loss.backward()

        def ours(gpt=gpt, ids=ids):
            layers.vocab_parallel_cross_entropy(gpt(ids.T), ids.T, vocab_size=131).sum().backward()

        for _ in range(2):
            found, most = collectives_of(theirs), collectives_of(ours)
            assert found.total() <= most.total(), (found, most)
        assert found["reduce_scatter"] == (16 if split else 0)
        assert split or found == {"allreduce": 16 + 4}  # and no logits are gathered


@on_ranks(4)
def test_clipping_and_a_whole_tensor_optimiser_give_one_processs_weights(rank):
    reference = tiny_model("qwen2_moe")
    reference(text(), labels=text()).loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
    torch.optim.Adafactor(reference.parameters()).step()
    for sizes in ({"tp": 4}, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}):
        start(**sizes)
        model = layers.parallelize(tiny_model("qwen2_moe"), sequence_parallel=True)
        model = layers.data_parallel(model)
        optimizer = layers.WholeTensorOptimizer(model, torch.optim.Adafactor, model.parameters())
        language_step(model, text())
        torch.testing.assert_close(layers.clip_grad_norm_(model, 0.1).float(), norm)
        optimizer.step()
        found = layers.full_state_dict(model)
        for name, weight in reference.named_parameters():
            if weight.dim() == 2:  # each expert is stepped apart, and a key's bias follows noise
                torch.testing.assert_close(found[name], weight.data, rtol=1e-4, atol=1e-5)


@on_ranks(4)
def test_a_run_in_fp8_resumes_and_reshards_on_other_layouts(rank, tmp_path):
    def build(**sizes):
        start(**sizes)
        model = tiny_model("qwen2_moe", tie_word_embeddings=True)
        model = layers.data_parallel(layers.parallelize(model, sequence_parallel=True))
        return (
            model,
            torch.optim.AdamW(model.parameters(), lr=1e-3),
            fp8.Fp8Manager(model, fp8.DelayedScaling()),
        )

    def train(model, optimizer, manager, step):
        with fp8.autocast(recipe=manager.recipe):
            loss = language_step(model, text(seed=step), step=step)
        norm = layers.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        manager.update()
        return torch.stack([loss, norm.double()])

    first = build(tp=2, ep=2)
    for step in range(2):
        train(*first, step)
    layers.save_checkpoint(tmp_path / "run", *first[:2])
    state = layers.full_state_dict(first[0])
    assert state["model.layers.0.self_attn.q_proj.fp8_meta.scaling_fwd.amax_history"].any()
    assert not state["lm_head.fp8_meta.scaling_fwd.amax_history"].any()
    expected = train(*first, 2)

    second = build(pp=2, cp=2)
    layers.load_checkpoint(tmp_path / "run", *second[:2])
    torch.testing.assert_close(layers.full_state_dict(second[0]), state, rtol=0, atol=0)
    torch.testing.assert_close(train(*second, 2), expected, rtol=0.05, atol=0)

    serving = ps.create_context(ps.Layout(4, tp=4))
    target = layers.parallelize(tiny_model("qwen2_moe", tie_word_embeddings=True), context=serving)
    layers.reshard(second[0], target)
    found, trained = layers.full_state_dict(target), layers.full_state_dict(second[0])
    for name, _ in target.named_parameters():
        assert torch.equal(found[name], trained[name]), name
