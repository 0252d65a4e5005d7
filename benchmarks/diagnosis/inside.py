"""Causes inside the model. The cases on models of transformers or timm run only where that is installed."""

import importlib.util
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.diagnosis.case import healthy, planted
from benchmarks.diagnosis.kit import CLASSES, WIDTH, Net, OnGpu, fit, loader, simulated_gpu

STEPS = 80


class Holder(pl.LightningModule):
    """`loss(net, batch)` gives the loss."""

    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def mlp(width):
    return nn.Sequential(nn.Linear(width, 256), nn.GELU(), nn.Linear(256, CLASSES))


def ids(vocabulary, width=32):
    return DataLoader(torch.randint(vocabulary, (8 * STEPS, width)), 8)


def pictures():
    return DataLoader(torch.randn(4 * STEPS, 3, 64, 64), 4)


def mean_square(net, batch):
    return net(batch).square().mean()


def padded_texts(width, longest):
    """A width of None pads to each batch's longest sample."""

    def collate(lengths):
        mask = torch.arange(width or max(lengths)) < torch.tensor(lengths)[:, None]
        return {"input_ids": torch.randint(1, 500, mask.shape) * mask, "attention_mask": mask.long()}

    return DataLoader(torch.randint(longest // 2, longest, (4 * STEPS,)).tolist(), 4, collate_fn=collate)


@planted("slow_module", "backward", words="Embedding", cure="sparse=True")
def a_large_embedding_has_a_dense_gradient(cured):
    fit(Holder(nn.Sequential(nn.Embedding(200_000, 64, sparse=cured), mlp(64)), mean_square), ids(200_000))


@planted("slow_module", words="Recurrence", cure="Replace the Python loop")
def a_running_sum_is_a_python_loop(cured):
    class Recurrence(nn.Module):
        def forward(self, values):
            if cured:
                return values.cumsum(1)
            sums = [values[:, 0]]
            for position in range(1, values.shape[1]):
                sums.append(sums[-1] + values[:, position])
            return torch.stack(sums, 1)

    fit(Holder(nn.Sequential(nn.Embedding(100, 32), Recurrence(), mlp(32)), mean_square), ids(100, 384))


@planted("slow_module", "backward", words="Index", cure="once")
def a_table_is_indexed_for_each_sample(cured):
    def loss(net, batch):
        rows = net.table[batch] if cured else torch.stack([net.table[sample] for sample in batch])
        return mean_square(net.head, rows)

    net = nn.ModuleDict({"head": mlp(64)})
    net.table = nn.Parameter(torch.zeros(20_000, 64))
    fit(Holder(net, loss), ids(20_000))


@planted("padding_heavy", words="longest", cure="longest")
def torchs_encoder_is_padded_to_a_fixed_width(cured):
    def loss(net, batch):
        hidden = net[1](net[0](batch["input_ids"]), src_key_padding_mask=batch["attention_mask"] == 0)
        return hidden.square().mean()

    net = nn.ModuleList([nn.Embedding(500, 64), nn.TransformerEncoderLayer(64, 2, 256, batch_first=True)])
    fit(Holder(net, loss), padded_texts(None if cured else 192, 40))


@healthy
def a_wide_head_has_most_of_the_arithmetic():
    fit(
        Holder(nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 64), nn.Linear(64, 12_000)), mean_square),
        ids(500),
    )


@healthy
def an_lstm_is_most_of_the_model():
    net = nn.ModuleList(
        [nn.Embedding(500, 64), nn.LSTM(64, 128, 2, batch_first=True), nn.Linear(128, CLASSES)]
    )
    fit(Holder(net, lambda net, batch: mean_square(net[2], net[1](net[0](batch))[0])), ids(500, 64))


def on_busy_gpu(extra):
    gpu = simulated_gpu()
    model = OnGpu(gpu, lambda module, batch_idx, logits, labels: extra(gpu, logits), kernels_s=0.03)
    fit(model, loader(150), accelerator="cuda", log_every_n_steps=10)


@planted("gpu_underused", "forward", cure="move that work")
def simulated_gpu_waits_for_host_matching(cured):
    def match(gpu, logits):
        gpu.wait()
        time.sleep(0 if cured else 0.022)  # the cause

    on_busy_gpu(match)


@healthy
def simulated_gpu_hides_work_on_the_host():
    on_busy_gpu(lambda gpu, logits: time.sleep(0.007))


@healthy
def a_small_classifier_on_the_cpu():
    model = Net(gpu_s=0)
    model.layers = nn.Sequential(
        nn.Linear(WIDTH, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 1024), mlp(1024)
    )
    fit(model, loader(150))


def language_model_loss(net, batch):
    return net(**batch, labels=batch["input_ids"]).loss


if importlib.util.find_spec("transformers"):
    from transformers import (
        BertConfig,
        BertForMaskedLM,
        BertModel,
        GPT2Config,
        GPT2LMHeadModel,
        ResNetConfig,
        ResNetModel,
    )

    SMALL_BERT = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 256,
    }

    @planted("padding_heavy", words="longest", cure="longest")
    def bert_is_padded_to_max_length(cured):
        net = BertForMaskedLM(BertConfig(vocab_size=500, **SMALL_BERT))
        fit(Holder(net, language_model_loss), padded_texts(None if cured else 160, 32))

    @planted("slow_module", "backward", words="word_embeddings", cure="sparse=True")
    def bert_has_a_multilingual_vocabulary(cured):
        net = BertModel(BertConfig(vocab_size=250_000, **SMALL_BERT))
        net.embeddings.word_embeddings.sparse = cured
        fit(Holder(net, lambda net, batch: net(batch).pooler_output.square().mean()), ids(250_000, 16))

    @healthy
    def gpt2_whose_head_has_most_of_the_arithmetic():
        net = GPT2LMHeadModel(GPT2Config(vocab_size=8000, n_embd=64, n_layer=2, n_head=2))
        fit(Holder(net, language_model_loss), padded_texts(None, 32))

    @healthy
    def resnet_of_transformers():
        net = ResNetModel(ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2]))
        fit(Holder(net, lambda net, batch: net(batch).pooler_output.square().mean()), pictures())


if importlib.util.find_spec("timm"):
    import timm

    @planted("slow_module", words="Normalize", cure="Replace the Python loop")
    def timms_vit_has_a_stem_that_loops_over_rows(cured):
        class Normalize(nn.Module):
            def forward(self, tokens):
                if cured:
                    return tokens / tokens.norm(dim=-1, keepdim=True)
                rows = tokens.reshape(-1, tokens.shape[-1])
                return torch.stack([row / row.norm() for row in rows]).view_as(tokens)

        net = timm.create_model("vit_tiny_patch16_224", img_size=64, patch_size=8, embed_dim=48, depth=2)
        net.norm_pre = Normalize()
        fit(Holder(net, mean_square), pictures())

    @healthy
    def vit_of_timm():
        fit(Holder(timm.create_model("vit_tiny_patch16_224", img_size=64, depth=4), mean_square), pictures())

    @healthy
    def efficientnet_of_timm():
        fit(Holder(timm.create_model("efficientnet_b0", num_classes=CLASSES), mean_square), pictures())

    @healthy
    def convnext_of_timm():
        fit(Holder(timm.create_model("convnext_atto", num_classes=CLASSES), mean_square), pictures())
