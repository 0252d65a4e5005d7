"""Tokens and FLOPs with transformers' models and collators, and with Inductor, which needs a C++ compiler."""

import pytest
import torch
import transformers

from tests.helpers import Fit
from tests.topics.throughput.flop_helpers import Trained, counted, flops
from tests.topics.throughput.test_flop_counting import MLP, ROWS, graphs, mlp, withheld  # noqa: F401
from tests.topics.throughput.test_throughput import PADDED, Text, speed, texts

pytestmark = pytest.mark.usefixtures("clock")
LAYERS, WIDTH, LENGTH, VOCABULARY, SEQUENCES = 2, 32, 16, 100, 3
BATCHES = [{"input_ids": torch.arange(SEQUENCES * LENGTH).view(SEQUENCES, LENGTH)}] * 7
# For each token: six times the weights in matrix products, and PaLM's term for attention.
GPT2 = SEQUENCES * LENGTH * (6 * (12 * LAYERS * WIDTH**2 + WIDTH * VOCABULARY) + 12 * LAYERS * WIDTH * LENGTH)


def language_model(net):
    return Trained(net.train(), lambda net, batch: net(**batch, labels=batch["input_ids"]).loss)


def gpt2(**options):
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": 4, "vocab_size": VOCABULARY}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False, **options))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_gpt2(attention, dropout):
    net = gpt2(attn_implementation=attention, attn_pdrop=dropout)
    assert flops(counted(language_model(net), BATCHES)) == GPT2


@pytest.mark.parametrize("reentrant", [True, False])
def test_gpt2_with_checkpointing(reentrant):
    net = gpt2()
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert flops(counted(language_model(net), BATCHES)) == GPT2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_llama_trains_bit_for_bit_as_without_counting(precision):
    def state(option):
        torch.manual_seed(0)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "vocab_size": VOCABULARY}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        net = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads))
        run = Fit(language_model(net), iter(BATCHES), monitor={"flops": option}, precision=precision)
        assert bool(flops(run)) == bool(option)
        return [*net.parameters(), *(weight.grad for weight in net.parameters()), torch.get_rng_state()]

    assert all(map(torch.equal, state("count"), state(None)))


def test_a_batch_encoding_and_a_packed_batch():
    own = speed(Fit(Text(forward=1000), texts(transformers.BatchEncoding(PADDED))))
    assert (own.tokens_per_s, own.padding_pct) == (15, 25)
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": [1] * 5}, {"input_ids": [1] * 8}])
    own = speed(Fit(Text(forward=1000), texts(packed)))
    assert (own.tokens_per_s, own.padding_pct) == (13, None)


def test_inductor_keeps_its_graphs_and_its_numbers_when_a_new_shape_compiles_in_a_count(graphs):  # noqa: F811
    def train(option):
        torch.manual_seed(0)
        torch._dynamo.reset()
        graphs.clear()
        net = torch.compile(mlp(), fullgraph=True)
        run = Fit(Trained(net), iter(ROWS + [torch.ones(12, 8)] * 7), monitor={"flops": option})
        return run, graphs["stats"]["unique_graphs"], list(net.parameters())

    (run, our_graphs, ours), (_, their_graphs, theirs) = train("count"), train(None)
    assert our_graphs == their_graphs == 2
    assert all(map(torch.equal, ours, theirs))
    assert round(run.series["throughput/tflops"][14] * 1e12) == 3 * MLP


def test_flex_attention_runs_and_is_named(graphs):  # noqa: F811
    from torch.nn.attention.flex_attention import flex_attention

    def loss(net, batch):
        flex_attention(*[torch.ones(1, 1, 4, 16)] * 3)
        return net(batch).sum()

    assert "flex_attention" in withheld(counted(Trained(mlp(), loss), ROWS))
